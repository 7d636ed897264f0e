"""Turns the bytes of a file, a hub data set or a TFDS data set into records."""
