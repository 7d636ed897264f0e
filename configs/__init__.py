"""The recipes that ship with the library. `jaxagents train NAME:SIZE` finds `NAME.py` here.

Each recipe has three sizes. `paper`, the default, has the paper's model and settings. `small`
trains SmolLM2-135M-Instruct on a CPU, and `demo` trains a tiny model in a generated world. A size
is built from layers of settings, in which a later layer overrides an earlier one.
"""
