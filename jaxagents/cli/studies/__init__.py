"""Comparisons over recipes, config values and seeds."""
