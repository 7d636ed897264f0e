"""Turns whatever names a corpus into a `Retriever`."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from jaxagents.models.embedding_config import KINDS, UnknownKind
from jaxagents.retrieval import cached, faiss_search
from jaxagents.retrieval.base import Retriever
from jaxagents.retrieval.bm25 import Bm25Retriever, Postings, postings_in_memory
from jaxagents.retrieval.building import finish_index
from jaxagents.retrieval.dense import DenseRetriever
from jaxagents.retrieval.embedding import VectorFile
from jaxagents.retrieval.files import Manifest, is_index
from jaxagents.retrieval.hosts import ALONE, Hosts
from jaxagents.retrieval.store import PassageStore
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage

if TYPE_CHECKING:
    from jaxagents.models.encoder import TextEncoder

Opener = Callable[[Hosts], Retriever]
"""An Opener builds what an index lacks, with the hosts that call it together, and loads it."""


def open_retriever(source: str | Path | Sequence[Passage], *, encoder: str = "") -> Retriever:
    """Opens passages, an index folder, a server's URL, or a corpus, which is indexed once.

    `encoder` names a model for dense search. Without it a corpus gets BM25, and an index folder
    uses what it was built with.
    """
    return check_source(source, encoder=encoder)(ALONE)


def check_source(source: str | Path | Sequence[Passage], *, encoder: str = "") -> Opener:
    """Refuses a bad source or encoder, and returns the rest of `open_retriever`.

    It embeds nothing, so a run can make all of its checks before that slow work.
    """
    if not isinstance(source, str | Path):
        passages = list(source)
        if not passages:
            raise UserError("The corpus has no passages.")
        return partial(open_passages, passages, load_encoder(encoder))
    source = str(source)
    if not source:
        raise UserError("No corpus was given.")
    if is_server(source):
        from jaxagents.retrieval.client import RemoteRetriever

        if encoder:
            say(f"The server ranks the passages, so {encoder!r} is not used.")
        remote = RemoteRetriever(source)
        return lambda hosts: remote
    if is_index(folder := Path(source).expanduser()):
        model = _encoder_of(folder, encoder)
        return lambda hosts: hosts.with_heartbeat(partial(_load, folder, model))
    model = load_encoder(encoder)
    find_folder = cache(partial(cached.folder_of_corpus, cached.CorpusRecord(source), model))
    # A corpus that was never read may be malformed, and a run must know its size to plan memory.
    if source not in cached.PUBLISHED_PASSAGES:
        find_folder()
    return partial(_finish_and_load, find_folder, model)


def is_server(source: str) -> bool:
    """Returns whether a source is the URL of a retrieval server."""
    return source.lower().startswith(("http://", "https://"))


def open_passages(
    passages: Sequence[Passage], model: "TextEncoder | None", hosts: Hosts
) -> Retriever:
    """Indexes passages that are in memory: with BM25, or with `model` and through the cache."""
    if model is None:
        return Bm25Retriever(passages, postings_in_memory(passages))
    # Embedding takes minutes, which a resumed run or a second evaluation should not pay again.
    return _finish_and_load(partial(cached.folder_of_passages, passages, model), model, hosts)


def load_encoder(name: str) -> "TextEncoder | None":
    """Returns the encoder of this name, or None for an empty name, which stands for BM25."""
    if not name:
        return None
    from jaxagents.models.encoder import TextEncoder

    return TextEncoder(name)


def _encoder_of(folder: Path, encoder: str) -> "TextEncoder | None":
    """Returns an index's encoder. It refuses an unfinished index, or another `encoder`."""
    manifest = Manifest.load(folder)
    if not manifest.complete:
        raise UserError(f"The index {folder} is unfinished. Run jaxagents index again to go on.")
    if encoder and not manifest.encoder:
        raise UserError(f"The index {folder} was built with BM25, not the encoder {encoder!r}.")
    if not (name := encoder or manifest.encoder):
        return None
    try:
        candidates = iter([load_encoder(name)])
    except UnknownKind:  # The index's digest tells which kind built it.
        candidates = (load_encoder(f"{kind}:{name}") for kind in KINDS)
    for model in candidates:
        if model and model.digest == manifest.encoder_digest:
            return model
    raise UserError(
        f"The index {folder} was built with another encoder: {name!r} differs in "
        f"weights, vocabulary or settings from {manifest.encoder!r} as it was then."
    )


def _finish_and_load(
    find_folder: Callable[[], Path], model: "TextEncoder | None", hosts: Hosts
) -> Retriever:
    folder = hosts.with_heartbeat(find_folder)
    if len(set(hosts.all_gather(folder.name))) > 1:
        raise UserError("The hosts see different corpora or encoders.")
    if model:  # If the vectors will need FAISS, say so before they are made.
        hosts.with_heartbeat(
            lambda: _searches_on_devices(Manifest.load(folder).passages, model.width)
        )
    finish_index(folder, model, hosts)
    return hosts.with_heartbeat(partial(_load, folder, model))


def _load(folder: Path, model: "TextEncoder | None") -> Retriever:
    manifest = Manifest.load(folder)
    passages = PassageStore(folder)
    if model is None:
        return Bm25Retriever(passages, Postings.load(folder))
    if manifest.kind == "dense":
        from jaxagents.retrieval.exact_search import ExactSearch

        vectors = VectorFile.finished(folder).rows
        if _searches_on_devices(*vectors.shape):
            return DenseRetriever(passages, model, ExactSearch(vectors).nearest)
        return DenseRetriever(passages, model, partial(faiss_search.nearest_on_host, vectors))
    path = Path(manifest.faiss_file or folder / faiss_search.INDEX)
    if manifest.faiss_file and faiss_search.file_digest(path) != manifest.faiss_file_digest:
        raise UserError(f"{path} has changed since the index {folder} was built on it.")
    index = faiss_search.read_index(path, model.width)
    return DenseRetriever(passages, model, partial(faiss_search.nearest_in_index, index))


def _searches_on_devices(count: int, width: int) -> bool:
    """Returns whether vectors of this shape fit on the devices. If not, FAISS must be installed."""
    from jaxagents.retrieval.exact_search import fits_on_devices

    if not (fits := fits_on_devices(count, width)):
        faiss_search.require(f"Searching {4 * count * width / 1e9:.1f} GB of vectors on the host")
    return fits
