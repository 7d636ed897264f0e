"""Serves OpenAI's chat completions, to an agent inside an episode or to a trained team's callers.

`server` speaks HTTP, and `protocol` reads and writes the bodies. `session` ties a key to one
episode, and `conversation` turns that episode's requests into calls of its tree.
"""
