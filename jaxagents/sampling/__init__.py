"""Samples replies with continuous batching, over a paged pool of keys and values.

Start at `sampler`, which deals requests out to replicas. A `replica` admits them, and runs the two
jitted `programs`, prefill and decode. One run of such a program is called a dispatch.
"""
