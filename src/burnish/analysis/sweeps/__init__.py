"""A grid of settings, trained as a study's arms and ranked by the runs' own held-out scores."""
