"""Keeps what has state right under forks: environments, workspaces and MCP servers."""
