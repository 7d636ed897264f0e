"""Writes and reads a run's logs: its metrics, its evaluations and its saved trees."""
