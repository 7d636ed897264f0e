"""Scores a reply against a gold answer, from 0 to 1. `table` lists the scorers by name."""
