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
from jaxagents.retrieval.files import Damaged, map_array, write_json
from jaxagents.retrieval.hosts import Hosts
from jaxagents.support.files import writing
from jaxagents.support.progress import counting
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage

if TYPE_CHECKING:
    from jaxagents.models.encoder import TextEncoder

SHARD_PASSAGES_PER_DEVICE = 1024
_VECTORS = "vectors.npy"


@dataclass
class VectorFile:
    """Holds an index folder's memory-mapped vectors, which may be only partly written."""

    rows: np.ndarray  # [passages, width]
    done: int
    """The rows before this one are on disk."""
    progress_file: Path | None = None
    """The file that records `done`, while there are rows to write."""

    @classmethod
    def finished(cls, folder: Path) -> "VectorFile":
        """Opens the vectors of a complete index, for reading."""
        rows = map_array(folder / _VECTORS)
        return cls(rows, len(rows))

    @classmethod
    def to_fill(cls, folder: Path, scratch: Path, count: int, width: int) -> "VectorFile":
        """Opens the vectors for writing, and keeps the rows that a stopped build has left."""
        path = folder / _VECTORS
        progress_file = scratch / "embedded.json"
        try:
            # Opened for writing, a file that was cut short would be padded with zeros.
            map_array(path)
            done = json.loads(progress_file.read_bytes())
        except (Damaged, FileNotFoundError, ValueError):
            done = 0
        # Writing to a map on a full disk would kill the process, perhaps hours from now.
        needed = 4 * (count - done) * width
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise UserError(
                f"The vectors need {needed / 1e9:.1f} GB more, and the disk of {folder} has "
                f"{free / 1e9:.1f} GB free. Make room there, and run the same command to go on."
            )
        if not done:
            progress_file.unlink(missing_ok=True)  # It may have outlived its file.
        mode = "r+" if done else "w+"
        with writing(path):
            rows = np.lib.format.open_memmap(path, mode, np.float32, (count, width))
        return cls(rows, done, progress_file)

    def extend(self, start: int, shard: np.ndarray) -> None:
        """Writes a shard [passages, width] from row `start` on, but for rows that are done."""
        stop = start + len(shard)
        if stop > self.done:
            assert self.progress_file and isinstance(self.rows, np.memmap) and start <= self.done
            self.rows[self.done : stop] = shard[self.done - start :]
            with writing(Path(str(self.rows.filename))):
                self.rows.flush()
            write_json(self.progress_file, stop)
            self.done = stop


def embed_corpus(
    passages: Sequence[Passage], encoder: "TextEncoder", file: VectorFile | None, hosts: Hosts
) -> None:
    """Completes every host's file. `file` is None on a host whose folder another one writes."""
    size = max(hosts.all_gather(SHARD_PASSAGES_PER_DEVICE * encoder.device_count))
    done_by_host = hosts.all_gather(file.done if file else None)
    least = min(done for done in done_by_host if done is not None)
    most = max(done for done in done_by_host if done is not None)
    this_host = hosts.index()

    def shards(start: int, stop: int) -> list[slice]:
        return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]

    def pass_on(shard: slice, source: int, rows: np.ndarray | None) -> None:
        """Sends a shard from the host `source`, whose `rows` it is, into every host's file."""
        count = shard.stop - shard.start
        sent = np.zeros((size, encoder.width), np.float32)  # One shape, so one program.
        if source == this_host:
            sent[:count] = rows
        received = hosts.broadcast(sent, source)[:count]
        if file:
            file.extend(shard.start, received)
        advance(by=count)

    with counting("Embedding passages", len(passages), least) as advance:
        # What any host still has is not embedded again, as when a VM was replaced.
        for shard in shards(least, most):
            pass_on(shard, done_by_host.index(most), file.rows[shard] if file else None)
        remaining = shards(most, len(passages))
        for first in range(0, len(remaining), len(done_by_host)):
            dealt = remaining[first : first + len(done_by_host)]
            has_shard = this_host < len(dealt)
            rows = dense.embed(passages[dealt[this_host]], encoder) if has_shard else None
            for source, shard in enumerate(dealt):
                pass_on(shard, source, rows)
            hosts.all_gather(None)  # No host starts a shard before its last one is on disk.
