"""Runs a team's function on tasks, and grows a tree of model calls for each one.

Read it from the outside in. `runner` starts the episodes of a batch, and `episode` runs and scores
one. The team's function talks to `team`, `scope` gives each of its calls a place, and `asking`
turns the call into a request. `replay` shares calls between episodes and starts the forks that
`branching` planned. `scheduler` hands the requests to the engine.
"""
