"""Measures the gradients that rules give at fixed weights, for the command `signal`."""
