"""Search over a corpus: BM25, dense vectors, or a server."""
