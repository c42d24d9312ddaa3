"""OpenAI's Chat Completions, as the job server and the agents' endpoint both serve it."""
