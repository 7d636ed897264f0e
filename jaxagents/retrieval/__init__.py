"""Searches a corpus with BM25, with dense vectors, or through a server.

Start at `opening.py`, which turns whatever names a corpus into a `Retriever`. `building.py` writes
an index folder, and `batching.py` is the tool through which episodes search.
"""
