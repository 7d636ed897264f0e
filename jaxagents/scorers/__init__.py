"""A reply and a gold answer to a score from 0 to 1."""
