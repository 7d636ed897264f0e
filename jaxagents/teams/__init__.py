"""The teams that ship with the library, each with its prompts and its reward."""
