"""Demonstrations for each team in its generated world.

Each public function is a `warm_start.source`: it takes a NumPy generator, and returns a few calls.
"""
