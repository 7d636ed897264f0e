"""The tokenizer, chat templates and the parts of a prompt."""
