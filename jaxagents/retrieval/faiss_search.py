"""Search with FAISS on the host: for vectors too large for the devices, or a published index."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxagents.retrieval.dense import embed
from jaxagents.retrieval.files import writing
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


class FaissSearch:
    def __init__(self, index: Any) -> None:
        self._index = index

    def nearest(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        scores, rows = self._index.search(queries, k)
        is_similarity = self._index.metric_type == require().METRIC_INNER_PRODUCT
        return scores if is_similarity else -scores, rows


class HostSearch:
    """Exact search over memory-mapped vectors, which may be larger than the host's memory."""

    def __init__(self, vectors: np.ndarray) -> None:
        self._vectors = vectors

    def nearest(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        faiss = require()
        return faiss.knn(queries, self._vectors, k, faiss.METRIC_INNER_PRODUCT)


def empty_index(factory: str, width: int) -> Any:
    faiss = require()
    try:
        return faiss.index_factory(width, factory, faiss.METRIC_INNER_PRODUCT)
    except RuntimeError as error:
        raise UserError(
            f"FAISS cannot build {factory!r} for vectors of {width} numbers: {_cause(error)}"
        ) from error


def write_index(vectors: np.ndarray, factory: str, folder: Path) -> None:
    faiss, index = require(), empty_index(factory, vectors.shape[1])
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
    with writing(folder / INDEX) as file:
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
    """A FAISS file names no corpus or encoder, so some passages must find themselves in it."""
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
    found = sum(
        any(row >= 0 and passages[row] == passage for row in its_nearest)
        for passage, its_nearest in zip(sample, nearest.tolist(), strict=True)
    )
    if 2 * found <= len(sample):
        raise UserError(
            f"{path} was built from another corpus, in another order or with another encoder: "
            f"only {found} of {len(sample)} sampled passages find themselves in it."
        )


def file_digest(path: Path) -> str:
    """Tells FAISS files apart by size and samples, since one may hold tens of gigabytes."""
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
    """Up to `wanted` numbers, evenly spread below `count`."""
    return np.linspace(0, count - 1, min(count, wanted)).round().astype(np.int64)


def _cause(error: Exception) -> str:
    """FAISS's message without the C++ signature that it starts with."""
    return str(error).strip().rpartition("failed: ")[2]


def require(purpose: str = "A FAISS index") -> Any:
    try:
        import faiss
    except ImportError as error:
        raise UserError(f"{purpose} needs FAISS: pip install faiss-cpu") from error
    return faiss
