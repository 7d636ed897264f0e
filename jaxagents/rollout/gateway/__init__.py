"""Serves OpenAI's and Anthropic's APIs, to an agent in an episode or to a trained team's callers.

`server` speaks HTTP, and each of `dialects` translates one API to the one `request`. `session` ties
a key to one episode, and `conversation` turns that episode's requests into calls of its tree.
"""
