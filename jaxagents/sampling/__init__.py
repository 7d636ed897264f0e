"""Continuous batching over a pool of keys and values."""
