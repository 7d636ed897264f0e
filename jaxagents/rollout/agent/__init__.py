"""Implements `Team.agent`: the tool loop, the tools that it offers, and its context."""
