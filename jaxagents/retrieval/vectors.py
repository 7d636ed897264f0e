"""Embeds a corpus shard by shard, with the shards dealt out to a job's hosts.

Shards travel between the hosts, which need no folder in common. A file fills from its start, so
one number says how far it has come, whatever number of hosts wrote it.
"""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxagents.retrieval import dense
from jaxagents.retrieval.files import Damaged, map_array, naming_failure, write_json
from jaxagents.retrieval.hosts import Hosts
from jaxagents.support.progress import counting
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage

if TYPE_CHECKING:
    from jaxagents.models.encoder import TextEncoder

SHARD_PASSAGES_PER_DEVICE = 1024
_VECTORS = "vectors.npy"


@dataclass
class VectorFile:
    rows: np.ndarray
    done: int
    """The rows before this one are on disk."""
    mark: Path | None = None
    """Where an unfinished file records `done`."""

    @classmethod
    def finished(cls, folder: Path) -> "VectorFile":
        rows = map_array(folder / _VECTORS)
        return cls(rows, len(rows))

    @classmethod
    def to_fill(cls, folder: Path, scratch: Path, count: int, width: int) -> "VectorFile":
        path, mark = folder / _VECTORS, scratch / "embedded.json"
        try:
            map_array(
                path
            )  # Opened for writing, one that was cut short would be padded with zeros.
            done = json.loads(mark.read_bytes())
        except (Damaged, FileNotFoundError, ValueError):
            done = 0
        # Writing to a map on a full disk would kill the process, perhaps hours from now.
        needed, free = 4 * (count - done) * width, shutil.disk_usage(folder).free
        if needed > free:
            raise UserError(
                f"The vectors need {needed / 1e9:.1f} GB more, and the disk of {folder} has "
                f"{free / 1e9:.1f} GB free. Make room there, and run the same command to go on."
            )
        if not done:
            mark.unlink(missing_ok=True)  # It may have outlived its file.
        mode = "r+" if done else "w+"
        with naming_failure(path):
            rows = np.lib.format.open_memmap(path, mode, np.float32, (count, width))
        return cls(rows, done, mark)

    def extend(self, start: int, shard: np.ndarray) -> None:
        """Keeps the rows that are new to this file."""
        stop = start + len(shard)
        if stop > self.done:
            assert self.mark and isinstance(self.rows, np.memmap) and start <= self.done
            self.rows[self.done : stop] = shard[self.done - start :]
            with naming_failure(Path(str(self.rows.filename))):
                self.rows.flush()
            write_json(self.mark, stop)
            self.done = stop


def fill(
    passages: Sequence[Passage], encoder: "TextEncoder", own: VectorFile | None, hosts: Hosts
) -> None:
    """Completes every host's file. `own` is None on a host whose folder another one writes."""
    size = max(hosts.all_gather(SHARD_PASSAGES_PER_DEVICE * encoder.device_count))
    marks = hosts.all_gather(own.done if own else None)
    kept = [mark for mark in marks if mark is not None]
    least, most = min(kept), max(kept)
    me, furthest = hosts.index(), marks.index(most)

    def shards(start: int, stop: int) -> list[slice]:
        return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]

    def pass_on(shard: slice, source: int, rows: np.ndarray | None) -> None:
        count = shard.stop - shard.start
        sent = np.zeros((size, encoder.width), np.float32)  # One shape, so one program.
        if source == me:
            sent[:count] = rows
        received = hosts.broadcast(sent, source)[:count]
        if own:
            own.extend(shard.start, received)
        advance(by=count)

    with counting("Embedding passages", len(passages), least) as advance:
        # What any host still has is not embedded again, as when a VM was replaced.
        for shard in shards(least, most):
            pass_on(shard, furthest, own.rows[shard] if own else None)
        left = shards(most, len(passages))
        for first in range(0, len(left), len(marks)):
            dealt = left[first : first + len(marks)]
            mine = dense.embed(passages[dealt[me]], encoder) if me < len(dealt) else None
            for source, shard in enumerate(dealt):
                pass_on(shard, source, mine)
            hosts.all_gather(None)  # No host starts a shard before its last one is on disk.
