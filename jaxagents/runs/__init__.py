"""The run folder: its checkpoints, its logs, its report, and how a run resumes from it."""
