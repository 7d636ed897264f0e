"""Reads files and hub data sets as tasks and passages.

`formats` turns bytes into records, `tasks` turns records into tasks, and `corpus` turns records and
documents into passages. `reading.read_source` takes a source of tasks through the first two, and
`conversations` reads the chats that a warm start teaches.
"""
