"""Reads an episode log as docs/runs.md says to."""


def prompt_of(tree, call):
    base, keep, add = (call["prompt"][key] for key in ("base", "keep", "add"))
    return add if base is None else prompt_of(tree, tree["calls"][base])[:keep] + add
