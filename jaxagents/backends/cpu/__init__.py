"""All that is only for CPUs."""
