"""Trains and compares recipes over config values and seeds, for the command `compare`."""
