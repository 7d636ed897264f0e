"""A folder for each paper, with its team, prompts and reward."""
