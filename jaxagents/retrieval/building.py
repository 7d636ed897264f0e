"""Builds an index folder, or goes on with one whose build was stopped.

A build copies the passages, adds BM25's weights or the vectors, and then marks the manifest
complete. `build_index` does all of that alone. A training job calls `start_index`, and later
`finish_index` on all of its hosts together.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxagents.retrieval import faiss_search
from jaxagents.retrieval.bm25 import Postings, write_postings
from jaxagents.retrieval.embedding import VectorFile, embed_corpus
from jaxagents.retrieval.files import MANIFEST, UNFINISHED, Damaged, Manifest, is_index, locked
from jaxagents.retrieval.hosts import ALONE, Hosts
from jaxagents.retrieval.store import PassageStore, corpus_digest, write_store
from jaxagents.support.files import writing
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage

if TYPE_CHECKING:
    from jaxagents.models.encoder import TextEncoder

_LOCK = ".build.lock"
_SCRATCH = "scratch"


def build_index(
    passages: Iterable[Passage],
    folder: Path,
    *,
    encoder: "TextEncoder | None" = None,
    faiss_factory: str = "",
    faiss_file: Path | None = None,
) -> Manifest:
    """Indexes `passages` with BM25, or with `encoder`. It never overwrites another index.

    `faiss_factory` also builds a FAISS index of that description from the vectors. `faiss_file`
    is a FAISS index of these passages that exists already, and is used where it lies.
    """
    wanted = _plan(encoder, faiss_factory, faiss_file)
    with _claimed(folder):
        manifest = _copy_or_match(passages, folder, wanted)
        if manifest.complete:
            return manifest
        store = PassageStore(folder)
        if encoder is None:
            write_postings(store, folder, _scratch(folder))
        elif faiss_file:
            faiss_search.check_published(faiss_file, store, encoder)
        else:
            file = VectorFile.to_fill(folder, _scratch(folder), len(store), encoder.width)
            embed_corpus(store, encoder, file, ALONE)
            if faiss_factory:
                faiss_search.write_index(np.asarray(file.rows), faiss_factory, folder)
        return _complete(folder)


def start_index(
    passages: Iterable[Passage], folder: Path, encoder: "TextEncoder | None"
) -> Manifest:
    """Copies the passages into an index folder. `finish_index` does the rest without the corpus."""
    with _claimed(folder):
        return _copy_or_match(passages, folder, _plan(encoder, "", None))


def finish_index(folder: Path, encoder: "TextEncoder | None", hosts: Hosts) -> None:
    """Adds the weights or the vectors that an index folder lacks. All hosts call it together.

    A host may have its own `folder` or share it with others. The one that locks it writes it.
    """
    if encoder is None:
        hosts.with_heartbeat(partial(_finish_bm25, folder))
        return
    while not all(hosts.all_gather(Manifest.load(folder).complete)):
        if not _embed_together(folder, encoder, hosts):
            # Another job has the folder. It may finish, or die and leave the rest to this one.
            hosts.with_heartbeat(partial(_wait_for, folder))


def _embed_together(folder: Path, encoder: "TextEncoder", hosts: Hosts) -> bool:
    """Completes the vectors on all hosts. Returns False if none could lock an unfinished folder."""
    store = PassageStore(folder)
    with _claimed(folder, wait=False) as is_held:
        file = VectorFile.finished(folder) if Manifest.load(folder).complete else None
        writes = is_held and file is None
        if not any(hosts.all_gather(writes)):
            return False
        if writes:
            file = VectorFile.to_fill(folder, _scratch(folder), len(store), encoder.width)
        embed_corpus(store, encoder, file, hosts)
        if writes:
            _complete(folder)
    hosts.all_gather(None)  # This is a barrier, as the others look at the manifest next.
    return True


def _finish_bm25(folder: Path) -> None:
    if not Manifest.load(folder).complete:
        with _claimed(folder):
            if not Manifest.load(folder).complete:  # The lock's last holder may have finished it.
                write_postings(PassageStore(folder), folder, _scratch(folder))
                _complete(folder)


def _wait_for(folder: Path) -> None:
    with _claimed(folder):
        pass


def _scratch(folder: Path) -> Path:
    """Returns the subfolder in which a build keeps its progress, so that it can go on."""
    (folder / _SCRATCH).mkdir(exist_ok=True)
    return folder / _SCRATCH


def _complete(folder: Path) -> Manifest:
    manifest = replace(Manifest.load(folder), complete=True).save(folder)
    shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
    return manifest


def _plan(encoder: "TextEncoder | None", faiss_factory: str, faiss_file: Path | None) -> Manifest:
    """Returns the wanted index's manifest, after all the checks that need no corpus."""
    if encoder is None:
        if faiss_factory or faiss_file:
            raise UserError("A FAISS index needs the encoder of its vectors: add --encoder.")
        return Manifest()
    if faiss_factory and faiss_file:
        raise UserError("Either build a FAISS index or bring one, not both.")
    wanted = Manifest(encoder=encoder.name, encoder_digest=encoder.digest)
    if faiss_file:
        faiss_search.read_index(faiss_file, encoder.width)
        digest = faiss_search.file_digest(faiss_file)
        return replace(wanted, faiss_file=str(faiss_file.absolute()), faiss_file_digest=digest)
    if faiss_factory:
        faiss_search.empty_index(faiss_factory, encoder.width)
    return replace(wanted, faiss_factory=faiss_factory)


@contextmanager
def _claimed(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Holds the folder against other builds. Yields False if one has it and `wait` is off."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. An index needs a folder.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if _contents(folder) and not is_index(folder):
        raise UserError(f"{folder} holds other files. Choose a new or empty folder for the index.")
    with locked(folder / _LOCK, f"building {folder}", wait) as is_held:
        if is_held and is_index(folder):
            for draft in folder.glob(f"*{UNFINISHED}"):
                draft.unlink()
        yield is_held


def _copy_or_match(passages: Iterable[Passage], folder: Path, wanted: Manifest) -> Manifest:
    """Copies the passages, or checks that the work in `folder` was done for this same index."""
    stored = Manifest.load(folder) if is_index(folder) else Manifest()
    # Until a published index has passed its check, nothing here is worth more than a new try.
    if not stored.corpus_digest or (stored.faiss_file and not stored.complete):
        wanted.save(folder)
        count, digest = write_store(passages, folder)
        if not count:
            raise UserError("The corpus has no passages.")
        return replace(wanted, passages=count, corpus_digest=digest).save(folder)

    advice = "Choose another folder, or delete this one."
    # An unfinished build may take another FAISS description: its vectors serve any.
    if (
        stored.encoder_digest != wanted.encoder_digest
        or stored.faiss_file_digest != wanted.faiss_file_digest
        or (stored.complete and stored.faiss_factory != wanted.faiss_factory)
    ):
        raise UserError(
            f"{folder} holds an index built with {stored.describe()}, which differs from "
            f"{wanted.describe()} as given now. {advice}"
        )
    if (digest := corpus_digest(passages)) != stored.corpus_digest:
        raise UserError(f"{folder} holds an index of another corpus. {advice}")
    # The encoder or the FAISS file may have moved.
    manifest = replace(
        wanted, passages=stored.passages, corpus_digest=digest, complete=stored.complete
    )
    return stored if manifest == stored else manifest.save(folder)


def empty_if_damaged(folder: Path) -> None:
    """Deletes the files of a damaged index. It is for the cache, where all can be built again."""
    if not _damage(folder):
        return
    with locked(folder / _LOCK, f"building {folder}"):
        if damage := _damage(folder):  # Another process may have built it again meanwhile.
            say(f"The cache's {damage.path} is damaged, so its index is built again.")
            shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
            for path in _contents(folder):
                path.unlink()


def _damage(folder: Path) -> Damaged | None:
    """Returns the first fault in the files that the manifest says are written."""
    if not is_index(folder):
        return Damaged(folder / MANIFEST, "it is cut short") if _contents(folder) else None
    try:
        manifest = Manifest.load(folder)
        if manifest.corpus_digest:
            PassageStore(folder)
        if manifest.complete and manifest.encoder:
            VectorFile.finished(folder)
        elif manifest.complete:
            Postings.load(folder)
    except Damaged as damage:
        return damage
    return None


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if path.name != _LOCK and path.suffix != UNFINISHED]
