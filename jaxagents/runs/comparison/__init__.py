"""Compares runs over seeds: their arms, whether they were scored alike, and which is best."""
