"""Holds the tools that ship with the library, and the sandbox that runs a model's code."""
