"""The Tinker API: other people's training loops, on shared copies of the registered models."""
