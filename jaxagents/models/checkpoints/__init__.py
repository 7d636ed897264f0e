"""Reads and writes decoder weights and LoRA adapters as Hugging Face safetensors.

One of our parameters stacks a matrix over layers, and over experts, where a checkpoint has a tensor
for each. `names` maps between the two. `fused` and `quantised` deal with the other ways in which
tensors are published.
"""
