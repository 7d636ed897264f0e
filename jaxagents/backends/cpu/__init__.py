"""Holds all the code that is only for CPUs."""
