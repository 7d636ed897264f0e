"""Fits a run to its devices: it chooses kernels and sizes, and works out the memory.

A `Backend` says what a kind of device can do. A `Placement` applies it to one model of a config.
`jaxagents plan` uses the same code, and `compiling` and `offline` to build the programs on no GPU.
"""
