"""Plain data: tasks, trees, the engine's protocol and errors."""
