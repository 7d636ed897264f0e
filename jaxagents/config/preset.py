"""Tells a shipped recipe's value from one that the user set."""


class Preset(str):
    """A recipe's choice for its own data. On other data it may go unused, which is no mistake."""
