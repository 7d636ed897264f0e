"""Credit: turns the rewards of a step's trees into advantages, and those into the loss table."""
