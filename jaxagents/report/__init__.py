"""Reads run folders, and shows them as an HTML page or a table. It needs no JAX."""
