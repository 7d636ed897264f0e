"""Where a run folder lives: on a file system, or in a Cloud Storage bucket."""

import json
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from etils import epath
from filelock import FileLock, Timeout

from jaxagents.types.errors import UserError

LOCK = ".lock"
_LEASE_SECONDS = 120
_TRANSFERS = 16


def in_bucket(location: object) -> bool:
    """Returns whether a path is in Cloud Storage."""
    return str(location).startswith("gs://")


def entries(folder: epath.Path) -> list[epath.Path]:
    """Lists a folder. epath's `glob` would take brackets in its path for a pattern."""
    return list(folder.iterdir()) if folder.is_dir() else []


def storage_at(location: str | epath.PathLike) -> "Disk | Bucket":
    """Returns the storage that holds a run folder."""
    if in_bucket(location):
        if set("*?[") & set(str(location)):
            raise UserError(f"A path in a bucket cannot hold *, ? or [, but is {location}.")
        return Bucket(epath.Path(location))
    if "://" in str(location):
        raise UserError(f"A run folder must be a local path or start with gs://, not {location}.")
    return Disk(Path(location).expanduser())


class Disk:
    """Stores a run on a file system. Files are written where they stay."""

    def __init__(self, path: Path) -> None:
        self.location, self.path = epath.Path(path), path

    def fetch(self, *patterns: str) -> None:
        """Does nothing, as the files are already here."""

    def publish(self) -> None:
        """Does nothing, as the files are already there."""

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder's lock, which a killed process lets go."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / LOCK, timeout=0).acquire()
        except Timeout:
            raise UserError(f"Another process is training in {self.path}.") from None
        with held:
            yield


class Bucket:
    """Stores a run in a bucket.

    An object cannot be appended to, so all but checkpoints goes through a local copy in `path`.
    """

    def __init__(self, location: epath.Path) -> None:
        import fsspec.config

        # Other hosts, and orbax's own client, write behind the back of a cached listing.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
        self._scratch = tempfile.TemporaryDirectory(prefix="jaxagents-")
        self.location, self.path = location, Path(self._scratch.name, location.name)
        self.path.mkdir()
        self._in_step: dict[Path, tuple[int, int]] = {}
        """This says how each local file looked when it last equalled its object."""
        self._lease, self._holder = location / LOCK, ""
        self._at_lease = threading.Lock()  # A read during a renewal could get half of each.

    def fetch(self, *patterns: str) -> None:
        """Downloads the files that match any of the patterns."""

        def download(source: epath.Path) -> None:
            file = self.path / source.relative_to(self.location)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(source.read_bytes())
            self._in_step[file] = _look_of(file)

        with self._explained(), ThreadPoolExecutor(_TRANSFERS) as pool:
            sources = [file for pattern in patterns for file in self.location.glob(pattern)]
            list(pool.map(download, sources))

    def publish(self) -> None:
        """Uploads what has changed, and removes what is gone."""
        files = [file for file in self.path.rglob("[!.]*") if file.is_file()]
        with self._explained():
            if self._holder and self._lessee()[0] != self._holder:
                raise UserError(f"Another process has taken over {self.location}.")
            for file in self._in_step.keys() - files:
                (self.location / file.relative_to(self.path)).unlink(missing_ok=True)
                del self._in_step[file]
            # A file in `evals` says that the rest of its evaluation is there.
            for file in sorted(files, key=lambda file: file.parent.name == "evals"):
                if (look := _look_of(file)) != self._in_step.get(file):
                    (self.location / file.relative_to(self.path)).write_bytes(file.read_bytes())
                    self._in_step[file] = look

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds a lease that runs out, as a bucket cannot tell that a process has died."""
        with self._explained():
            if (left := self._lessee()[1] - time.time()) > 0:
                raise UserError(
                    f"Another process is training in {self.location}. "
                    f"If it was killed, its lock runs out in {left:.0f} s."
                )
            self._holder = uuid.uuid4().hex
            self._renew()
        done = threading.Event()

        def keep_renewing() -> None:
            while not done.wait(_LEASE_SECONDS / 4):
                with suppress(UserError), self._explained():  # `publish` reports a lasting fault.
                    if self._lessee()[0] == self._holder:
                        self._renew()

        renewer = threading.Thread(target=keep_renewing, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()
            with suppress(UserError), self._explained():
                if self._lessee()[0] == self._holder:
                    self._lease.unlink()
            self._holder = ""

    def _lessee(self) -> tuple[str, float]:
        """Returns who holds the lease, and until when."""
        try:
            with self._at_lease:
                lease = json.loads(self._lease.read_bytes())
        except (FileNotFoundError, ValueError):  # A folder copied from a disk has an empty one.
            return "", 0.0
        return lease["holder"], lease["until"]

    def _renew(self) -> None:
        lease = {"holder": self._holder, "until": int(time.time()) + _LEASE_SECONDS}
        with self._at_lease:
            self._lease.write_text(json.dumps(lease))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # The clients' errors share no other base.
            raise UserError(f"Cannot use {self.location}: {str(error)[:300]}") from error


def _look_of(file: Path) -> tuple[int, int]:
    stat = file.stat()
    return stat.st_mtime_ns, stat.st_size
