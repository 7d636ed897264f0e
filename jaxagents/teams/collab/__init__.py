"""Collaborative writing and coding: roles that act in rounds on one shared workspace."""
