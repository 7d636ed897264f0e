"""Finds a corpus's index folder in the cache, and copies the passages there with one reading.

A folder is named for the digest of its passages and for its encoder, so copies of a corpus share
it. `building.finish_index` adds the weights or the vectors.
"""

import hashlib
import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxagents.data import corpus
from jaxagents.retrieval.building import empty_if_damaged, start_index
from jaxagents.retrieval.files import FORMAT, Manifest, is_index, locked, write_json
from jaxagents.retrieval.store import PassageStore, corpus_digest
from jaxagents.support.caches import cache_folder
from jaxagents.types.tree import Passage

if TYPE_CHECKING:
    from jaxagents.models.encoder import TextEncoder

HASHED_BELOW_BYTES = 64 << 20
"""A smaller corpus is hashed, which is quick and does not trust timestamps."""
PUBLISHED_PASSAGES = {"hf:PeterJinGo/wiki-18-corpus/wiki-18.jsonl.gz": 21_015_324}
"""The size of the shipped recipes' corpus, so that they can be planned before it is fetched."""


class CorpusRecord:
    """Remembers the digest and the size of a parsed corpus, while its files stay the same."""

    def __init__(self, source: str) -> None:
        self.source = source
        local = Path(source).expanduser()
        self._is_local = local.exists()
        key = _hash(str(local.absolute()) if self._is_local else source)
        self.path = cache_folder("corpora") / f"v{FORMAT}-{key[:32]}.json"

    @cached_property
    def fingerprint(self) -> str:
        """Fetches the corpus's files, and returns a hash that changes with them, if it has any."""
        stats = {str(path): path.stat() for path in corpus.corpus_files(self.source)}
        if not stats:
            return ""
        if sum(stat.st_size for stat in stats.values()) < HASHED_BELOW_BYTES:
            return _hash([(f, hashlib.sha256(Path(f).read_bytes()).hexdigest()) for f in stats])
        # Unlike the modification time, the change time cannot be set back by a copy or an editor.
        return _hash(
            [(f, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats.items()]
        )

    def digest(self) -> str:
        """Returns the digest of the passages, or an empty string if the files may have changed."""
        stored = self._stored()
        is_current = self.fingerprint and stored.get("state") == self.fingerprint
        return stored["digest"] if is_current else ""

    def passage_count(self) -> int | None:
        """Returns the corpus's size if it is known.

        It fetches nothing, so a corpus from elsewhere has the size of its last reading.
        """
        stored = self._stored()
        return stored["passages"] if stored and (not self._is_local or self.digest()) else None

    def save(self, digest: str, passages: int) -> None:
        """Records what a reading of the files, as they are now, has found."""
        write_json(self.path, {"state": self.fingerprint, "digest": digest, "passages": passages})

    def _stored(self) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError):
            return json.loads(self.path.read_bytes())
        return {}


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def folder_of_passages(passages: Sequence[Passage], encoder: "TextEncoder | None") -> Path:
    """Returns the index folder of these passages, which then holds at least their text."""
    folder = _folder(corpus_digest(passages), encoder)
    if not _has_text(folder):
        start_index(passages, folder, encoder)
    return folder


def folder_of_corpus(record: CorpusRecord, encoder: "TextEncoder | None") -> Path:
    """Returns the index folder of this corpus, which then holds at least its text."""
    # A source with no files to go by has to be read each time.
    fresh_digest = "" if record.fingerprint else corpus_digest(corpus.read_corpus(record.source))

    def existing_folder() -> Path | None:
        digest = fresh_digest or record.digest()
        return folder if digest and _has_text(folder := _folder(digest, encoder)) else None

    if folder := existing_folder():
        if fresh_digest:
            record.save(fresh_digest, Manifest.load(folder).passages)
        return folder
    with locked(record.path.with_suffix(".lock"), f"reading {record.source}"):
        return existing_folder() or _copy_corpus(record, encoder)


def _copy_corpus(record: CorpusRecord, encoder: "TextEncoder | None") -> Path:
    """Reads a corpus into the cache, and returns its folder.

    The folder is named for the passages, so they go to a draft until all have been read.
    """
    draft = cache_folder("indexes") / f".{record.path.stem}"
    shutil.rmtree(draft, ignore_errors=True)
    try:
        manifest = start_index(corpus.read_corpus(record.source), draft, encoder)
        folder = _folder(manifest.corpus_digest, encoder)
        with suppress(OSError):  # A folder that is there already may hold vectors, and stays.
            draft.rename(folder)
        if not _has_text(folder):
            start_index(PassageStore(draft), folder, encoder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    record.save(manifest.corpus_digest, manifest.passages)
    return folder


def _folder(digest: str, encoder: "TextEncoder | None") -> Path:
    method = encoder.digest[:16] if encoder else "bm25"
    return cache_folder("indexes") / f"v{FORMAT}-{digest[:32]}-{method}"


def _has_text(folder: Path) -> bool:
    """Returns whether the folder holds all of its passages. A damaged one is emptied first."""
    empty_if_damaged(folder)
    return is_index(folder) and bool(Manifest.load(folder).corpus_digest)
