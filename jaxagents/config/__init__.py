"""Configs: their keys and defaults, recipes, overrides and checks."""
