"""The run folder: checkpoints, logs, their migration, and the report."""
