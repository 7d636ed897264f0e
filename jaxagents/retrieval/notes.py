"""What is remembered of a corpus that has been parsed, for as long as its files stay the same."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxagents.data.corpus import corpus_files
from jaxagents.retrieval.files import write_json
from jaxagents.retrieval.manifest import FORMAT
from jaxagents.support.caches import cache_folder

# A smaller corpus is hashed, which is quick and does not trust timestamps.
HASHED_BELOW_BYTES = 64 << 20
# The shipped recipes' corpus, so that they can be planned and checked before it is fetched.
PUBLISHED_PASSAGES = {"hf:PeterJinGo/wiki-18-corpus/wiki-18.jsonl.gz": 21_015_324}


class Note:
    def __init__(self, source: str) -> None:
        local = Path(source).expanduser()
        self.source, self._is_local = source, local.exists()
        key = _hash(str(local.absolute()) if self._is_local else source)
        self.path = cache_folder("corpora") / f"v{FORMAT}-{key[:32]}.json"

    @cached_property
    def state(self) -> str:
        """Changes with the corpus's files, which it fetches. Empty if they cannot be told."""
        files = {str(path): path.stat() for path in corpus_files(self.source)}
        if not files:
            return ""
        if sum(stat.st_size for stat in files.values()) < HASHED_BELOW_BYTES:
            return _hash([(n, hashlib.sha256(Path(n).read_bytes()).hexdigest()) for n in files])
        # Unlike the modification time, the change time cannot be set back by a copy or an editor.
        return _hash(
            [(n, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in files.items()]
        )

    def digest(self) -> str:
        """Empty unless the corpus is known to be as it was."""
        stored = self._stored()
        return stored["digest"] if self.state and stored.get("state") == self.state else ""

    def passages(self) -> int | None:
        """It fetches nothing, so a corpus from elsewhere has the count of its last reading."""
        stored = self._stored()
        return None if not stored or (self._is_local and not self.digest()) else stored["passages"]

    def save(self, digest: str, passages: int) -> None:
        write_json(self.path, {"state": self.state, "digest": digest, "passages": passages})

    def _stored(self) -> dict[str, Any]:
        try:
            return json.loads(self.path.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
