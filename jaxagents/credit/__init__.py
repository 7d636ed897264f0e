"""Pure functions from scored trees to the loss table."""
