"""Packing, losses and the jitted update."""
