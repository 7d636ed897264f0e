"""Turns whatever names a corpus into something to search."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxagents.caches import cache_folder
from jaxagents.errors import UserError
from jaxagents.retrieval import dense, faiss_search
from jaxagents.retrieval.base import Retriever
from jaxagents.retrieval.bm25 import Bm25Retriever, Postings
from jaxagents.retrieval.bm25_building import postings_in_memory
from jaxagents.retrieval.building import build_index
from jaxagents.retrieval.files import map_array
from jaxagents.retrieval.manifest import FORMAT, Manifest, is_index
from jaxagents.retrieval.notes import Note
from jaxagents.retrieval.store import PassageStore, corpus_digest
from jaxagents.tree import Passage

if TYPE_CHECKING:
    from jaxagents.model.encoder import TextEncoder


def open_retriever(source: str | Sequence[Passage], *, encoder: str = "") -> Retriever:
    """Opens passages, an index folder, a server's URL, or a corpus, which is indexed once.

    `encoder` names a model for dense search. Without it a corpus gets BM25, and an index folder
    uses what it was built with.
    """
    if not isinstance(source, str | Path):
        return _open_passages(list(source), encoder)
    source = str(source)
    if not source:
        raise UserError("No corpus was given.")
    if is_server(source):
        from jaxagents.retrieval.client import RemoteRetriever

        if encoder:
            print(f"The server ranks the passages, so {encoder!r} is not used.", file=sys.stderr)
        return RemoteRetriever(source)
    if is_index(Path(source).expanduser()):
        return open_index(Path(source).expanduser(), encoder=encoder)
    return _open_corpus(source, encoder)


def is_server(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def open_index(folder: Path, *, encoder: str = "") -> Retriever:
    manifest = Manifest.load(folder)
    if not manifest.complete:
        raise UserError(f"The index {folder} is unfinished. Run jaxagents index again to go on.")
    if encoder and not manifest.encoder:
        raise UserError(f"The index {folder} was built with BM25, not the encoder {encoder!r}.")
    model = load_encoder(encoder or manifest.encoder)
    if model and model.digest != manifest.encoder_digest:
        raise UserError(
            f"The index {folder} was built with another encoder: {model.name!r} differs in "
            f"weights, vocabulary or settings from {manifest.encoder!r} as it was then."
        )
    return _open_files(folder, manifest, model)


def load_encoder(name: str) -> "TextEncoder | None":
    if not name:
        return None
    from jaxagents.model.encoder import TextEncoder

    return TextEncoder(name)


def _open_files(folder: Path, manifest: Manifest, model: "TextEncoder | None") -> Retriever:
    passages = PassageStore(folder)
    if model is None:
        return Bm25Retriever(passages, Postings.load(folder))
    if manifest.kind == "dense":
        return dense.DenseRetriever(passages, model, _exact(map_array(folder / dense.VECTORS)))
    path = Path(manifest.faiss_file or folder / faiss_search.INDEX)
    if manifest.faiss_file and faiss_search.file_digest(path) != manifest.faiss_file_digest:
        raise UserError(f"{path} has changed since the index {folder} was built on it.")
    index = faiss_search.read_index(path, model.width)
    return dense.DenseRetriever(passages, model, faiss_search.FaissSearch(index))


def _exact(vectors: np.ndarray) -> dense.VectorSearch:
    from jaxagents.retrieval.exact_search import ExactSearch, fits_on_devices

    fits = fits_on_devices(*vectors.shape)
    return ExactSearch(vectors) if fits else faiss_search.HostSearch(vectors)


def _open_passages(passages: list[Passage], encoder: str) -> Retriever:
    if not passages:
        raise UserError("The corpus has no passages.")
    model = load_encoder(encoder)
    if model is None:
        return Bm25Retriever(passages, postings_in_memory(passages))
    # Embedding takes minutes, which a resumed run or a second evaluation should not pay again.
    folder = _cached_index(corpus_digest(passages), model)
    return _open_files(
        folder, _finished(folder) or build_index(passages, folder, encoder=model), model
    )


def _open_corpus(source: str, encoder: str) -> Retriever:
    from jaxagents.tasks.corpus import read_corpus

    note = Note(source)
    digest = note.digest() or corpus_digest(read_corpus(source))
    model = load_encoder(encoder)
    folder = _cached_index(digest, model)
    manifest = _finished(folder) or build_index(read_corpus(source), folder, encoder=model)
    if manifest.corpus_digest != digest:
        raise UserError(f"{source} changed while it was indexed. Delete {folder} and try again.")
    note.save(digest, manifest.passages)
    return _open_files(folder, manifest, model)


def _cached_index(digest: str, model: "TextEncoder | None") -> Path:
    method = model.digest[:16] if model else "bm25"
    return cache_folder("indexes") / f"v{FORMAT}-{digest[:32]}-{method}"


def _finished(folder: Path) -> Manifest | None:
    manifest = Manifest.load(folder) if is_index(folder) else None
    return manifest if manifest and manifest.complete else None
