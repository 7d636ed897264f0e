"""Training: takes steps, and keeps a run's logs and checkpoints as it goes."""
