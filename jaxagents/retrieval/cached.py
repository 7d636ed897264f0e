"""Where the cache keeps a corpus's index, and how its passages get there with one reading."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from jaxagents.data import corpus
from jaxagents.retrieval.building import empty_if_damaged, start_index
from jaxagents.retrieval.files import locked
from jaxagents.retrieval.manifest import FORMAT, Manifest, is_index
from jaxagents.retrieval.notes import Note
from jaxagents.retrieval.store import PassageStore, corpus_digest
from jaxagents.support.caches import cache_folder
from jaxagents.types.tree import Passage

if TYPE_CHECKING:
    from jaxagents.models.encoder import TextEncoder


def folder_of_passages(passages: Sequence[Passage], encoder: "TextEncoder") -> Path:
    """The index of these passages, which holds at least their text."""
    folder = _folder(corpus_digest(passages), encoder)
    if not _has_text(folder):
        start_index(passages, folder, encoder)
    return folder


def folder_of_corpus(note: Note, encoder: "TextEncoder | None") -> Path:
    """The index of this corpus, which holds at least its text."""
    # A source with no files to go by has to be read each time.
    unnoted = "" if note.state else corpus_digest(corpus.read_corpus(note.source))

    def found() -> Path | None:
        digest = unnoted or note.digest()
        return folder if digest and _has_text(folder := _folder(digest, encoder)) else None

    if folder := found():
        if unnoted:
            note.save(unnoted, Manifest.load(folder).passages)
        return folder
    with locked(note.path.with_suffix(".lock"), f"reading {note.source}"):
        return found() or _copy(note, encoder)


def _copy(note: Note, encoder: "TextEncoder | None") -> Path:
    """The folder is named for the passages, so they go to a draft until all have been read."""
    draft = cache_folder("indexes") / f".{note.path.stem}"
    shutil.rmtree(draft, ignore_errors=True)
    try:
        manifest = start_index(corpus.read_corpus(note.source), draft, encoder)
        folder = _folder(manifest.corpus_digest, encoder)
        with suppress(OSError):  # A folder that is there already may hold vectors, and stays.
            draft.rename(folder)
        if not _has_text(folder):
            start_index(PassageStore(draft), folder, encoder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    note.save(manifest.corpus_digest, manifest.passages)
    return folder


def _folder(digest: str, encoder: "TextEncoder | None") -> Path:
    method = encoder.digest[:16] if encoder else "bm25"
    return cache_folder("indexes") / f"v{FORMAT}-{digest[:32]}-{method}"


def _has_text(folder: Path) -> bool:
    empty_if_damaged(folder)
    return is_index(folder) and bool(Manifest.load(folder).corpus_digest)
