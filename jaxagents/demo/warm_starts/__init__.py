"""Demonstrations for each team in its generated world."""
