"""OpenAI's chat completions: for an agent inside an episode, and for a trained team's callers."""
