"""Holds the plain data that all packages share: tasks, trees, the engine's protocol and errors."""
