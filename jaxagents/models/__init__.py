"""The transformer, its sharding, and Hugging Face checkpoints in and out."""
