"""The shipped teams. Each paper has a folder with its team, prompts and reward."""
