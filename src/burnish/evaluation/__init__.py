"""Scores on held-out problems, each with an interval."""
