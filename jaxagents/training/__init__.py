"""The trainer and its loop, with annotation, evaluation, warm starts and hosts."""
