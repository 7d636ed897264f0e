"""Shows run folders as one HTML page. It needs no JAX."""
