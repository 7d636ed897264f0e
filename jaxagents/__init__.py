"""Train teams of LLM agents end to end with reinforcement learning."""
