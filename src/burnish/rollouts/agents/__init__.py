"""Train a user's own program, which calls the model through a recording endpoint."""
