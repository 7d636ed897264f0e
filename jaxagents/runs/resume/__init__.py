"""Decides whether a command asks for the run that its folder holds.

`settings` finds the config to go on with. `identity` compares that config, and the `digests` of the
data, with what the folder has stored. `rescoring` finds out whether the scoring has changed.
"""
