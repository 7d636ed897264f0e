"""Defines the decoder and the retrieval encoder, shards them, and reads and writes checkpoints.

Start at `architecture` for a model's shape, then read `decoder` and `layer`. A layer gets its
attention from its caller: `tree_attention` or `windowed_attention` in the update, and one of those
in `sampling` for decoding.
"""
