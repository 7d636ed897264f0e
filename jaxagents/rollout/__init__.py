"""Runs team code: prompts, calls, tools, and forks by replay."""
