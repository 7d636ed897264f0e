"""Translates each API to and from the one `ChatRequest` and its `Answer`.

Every module here has `read_request`, `response`, `events` and `error_body`. The other two dialects
rewrite their requests as chat completions, so that one conversation gives one prompt in all three.
"""
