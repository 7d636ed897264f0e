"""Searches with FAISS on the host. It serves a published index, or vectors that fit no device."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxagents.retrieval.dense import embed
from jaxagents.retrieval.files import atomic_file
from jaxagents.support.progress import counting
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage

if TYPE_CHECKING:
    from jaxagents.models.encoder import TextEncoder

INDEX = "vectors.faiss"
_ADDED_AT_ONCE = 65_536
_TRAINING_VECTORS = 262_144
_TRAINING_VECTORS_PER_LIST = 40
# FAISS's own defaults, 1 list and 16 candidates, miss many of the true neighbours.
_LISTS_PROBED = 64
_GRAPH_CANDIDATES = 128
_SAMPLE_PASSAGES = 32
_SAMPLE_HITS = 10


def nearest_in_index(index: Any, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Searches a FAISS index, as a `dense.Nearest`. A distance scores as its negative."""
    scores, rows = index.search(queries, k)
    return (scores if index.metric_type == require().METRIC_INNER_PRODUCT else -scores), rows


def nearest_on_host(vectors: np.ndarray, queries: np.ndarray, k: int) -> Any:
    """Searches exactly, as a `dense.Nearest`. Mapped `vectors` may exceed the host's memory."""
    return require().knn(queries, vectors, k, require().METRIC_INNER_PRODUCT)


def empty_index(factory: str, width: int) -> Any:
    """Returns a new index by inner product, from a description such as `IVF4096,SQ8`."""
    faiss = require()
    try:
        return faiss.index_factory(width, factory, faiss.METRIC_INNER_PRODUCT)
    except RuntimeError as error:
        raise UserError(
            f"FAISS cannot build {factory!r} for vectors of {width} numbers: {_cause(error)}"
        ) from error


def write_index(vectors: np.ndarray, factory: str, folder: Path) -> None:
    """Trains and fills an index of `vectors` [passages, width], and saves it in an index folder."""
    faiss = require()
    index = empty_index(factory, vectors.shape[1])
    lists = faiss.try_extract_index_ivf(index)
    wanted = max(_TRAINING_VECTORS, _TRAINING_VECTORS_PER_LIST * lists.nlist if lists else 0)
    try:
        with counting("Building the FAISS index", len(vectors)) as advance:
            if not index.is_trained:
                index.train(vectors[_spread(len(vectors), wanted)])
            for start in range(0, len(vectors), _ADDED_AT_ONCE):
                part = vectors[start : start + _ADDED_AT_ONCE]
                index.add(part)
                advance(by=len(part))
    except RuntimeError as error:
        raise UserError(
            f"FAISS cannot build {factory!r} from {len(vectors)} vectors: {_cause(error)}. "
            "The vectors are kept: run the command again with another --faiss, or none."
        ) from error
    with atomic_file(folder / INDEX) as file:
        failures: list[OSError] = []

        def write(data: bytes) -> None:
            try:
                file.write(data)
            except OSError as error:  # FAISS would drop its cause.
                failures.append(error)

        faiss.write_index(index, faiss.PyCallbackIOWriter(write))
        if failures:
            raise failures[0]


def read_index(path: Path, width: int) -> Any:
    """Returns a FAISS file, memory-mapped and set to search well. It refuses another `width`."""
    faiss = require()
    _require_file(path)
    try:
        index = faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
    except (RuntimeError, MemoryError) as error:
        raise UserError(f"{path} is not a whole FAISS index: {_cause(error)}") from error
    if index.d != width:
        raise UserError(
            f"{path} was built with another encoder: its vectors have {index.d} numbers, "
            f"and this encoder's have {width}."
        )
    if lists := faiss.try_extract_index_ivf(index):
        lists.nprobe = max(lists.nprobe, _LISTS_PROBED)
    if hasattr(index, "hnsw"):
        index.hnsw.efSearch = max(index.hnsw.efSearch, _GRAPH_CANDIDATES)
    return index


def check_published(path: Path, passages: Sequence[Passage], encoder: "TextEncoder") -> None:
    """Refuses a FAISS file that was not built from these passages with this encoder.

    The file names neither, so most of a sample of the passages must find themselves in it.
    """
    index = read_index(path, encoder.width)
    if index.ntotal != len(passages):
        raise UserError(
            f"{path} is an index of another corpus: it has {index.ntotal:,} vectors, and the "
            f"corpus has {len(passages):,} passages."
        )
    rows = _spread(len(passages), _SAMPLE_PASSAGES)
    sample = [passages[row] for row in rows.tolist()]
    # In a small corpus, ten hits would hold the passage by chance.
    k = max(1, min(_SAMPLE_HITS, len(passages) // 20))
    _, nearest = index.search(embed(sample, encoder), k)
    if nearest.max() >= len(passages):
        raise UserError(f"The ids in {path} are not row numbers of the corpus.")
    matches = sum(
        any(row >= 0 and passages[row] == passage for row in neighbours)
        for passage, neighbours in zip(sample, nearest.tolist(), strict=True)
    )
    if 2 * matches <= len(sample):
        raise UserError(
            f"{path} was built from another corpus, in another order or with another encoder: "
            f"only {matches} of {len(sample)} sampled passages find themselves in it."
        )


def file_digest(path: Path) -> str:
    """Returns a digest of a file's size and of samples of it, as it may hold tens of gigabytes."""
    _require_file(path)
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in _spread(size, 256).tolist():
            file.seek(offset)
            digest.update(file.read(4096))
    return digest.hexdigest()


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"The FAISS index {path} does not exist.")


def _spread(count: int, wanted: int) -> np.ndarray:
    """Returns up to `wanted` numbers, evenly spread below `count`."""
    return np.linspace(0, count - 1, min(count, wanted)).round().astype(np.int64)


def _cause(error: Exception) -> str:
    """Returns FAISS's message without the C++ signature that it starts with."""
    return str(error).strip().rpartition("failed: ")[2]


def require(purpose: str = "A FAISS index") -> Any:
    """Returns the module `faiss`, or says that `purpose` needs it to be installed."""
    try:
        import faiss
    except ImportError as error:
        raise UserError(f"{purpose} needs FAISS: pip install faiss-cpu") from error
    return faiss
