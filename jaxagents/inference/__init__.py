"""Inference: uses a team with fixed weights, to answer, evaluate, diagnose, serve or export."""
