"""Score a run's samples again, and compare with the rewards that it recorded."""
