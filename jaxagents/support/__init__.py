"""Helpers that any package may use: files, caches, HTTP, threads, secrets and progress."""
