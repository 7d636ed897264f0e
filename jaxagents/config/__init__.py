"""The config: its schema, the recipes that fill it, and the overrides on top of them."""
