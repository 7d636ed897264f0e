"""The recipes that ship with the library, found by name."""
