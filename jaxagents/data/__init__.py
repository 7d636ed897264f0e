"""Files and hub sets to tasks and passages."""
