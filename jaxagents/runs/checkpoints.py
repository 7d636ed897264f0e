"""Orbax checkpoints, written in the background, to a file system or a bucket.

Step 0 holds `start`, the whole model before training, and `start@KEY` for each other model. A later
step holds, for each thing that is trained, `NAME` and `NAME.optimizer`. With a lag, `NAME.lagN` has
the weights of N steps before.
"""

import errno
import itertools
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from jaxagents.config.roles import START, on_model
from jaxagents.distributed import hosts
from jaxagents.learning.optimizer import TrainState
from jaxagents.models.decoder import Params
from jaxagents.runs.orbax_noise import filter_noise
from jaxagents.runs.storage import entries, in_bucket
from jaxagents.types.errors import UserError

_INDEX, _MARK = "_CHECKPOINT_METADATA", "commit_success.txt"
_NO_DAMAGE = (
    r"(RESOURCE_EXHAUSTED|UNAVAILABLE|DEADLINE_EXCEEDED|UNAUTHENTICATED|(?i:permission.denied)).*"
)


class Damaged(UserError):
    """A checkpoint's files cannot be read, and never will be."""


class Checkpoints:
    def __init__(self, folder: epath.Path, before_save: Callable[[], None]) -> None:
        self._folder = folder if in_bucket(folder) else folder.resolve()
        self._before_save = before_save
        self._writer: Any = None
        filter_noise()

    def steps(self) -> list[int]:
        """Those whose save came to an end. Only reading one shows whether it is still sound."""
        # On a disk a folder is renamed once whole. A bucket cannot do that, and gets a mark.
        named = (path for path in entries(self._folder) if path.name.isdecimal())
        return sorted(int(path.name) for path in named if not _left_by_a_crash(path))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Saves happen inside this. The last one is whole when it ends."""
        for path in entries(self._folder) if jax.process_index() == 0 else ():
            if _left_by_a_crash(path):
                path.rmtree()
        try:
            yield
        finally:
            with self._explained():
                writer, self._writer = self._writer, None
                if writer:
                    writer.close()

    def save_start(self, starts: Mapping[str, Params]) -> None:
        self._save(0, {on_model(START, key): params for key, params in starts.items()})

    def start(self, key: str, layout: Params) -> Params:
        return self.weights(0, on_model(START, key), layout)

    def save(
        self,
        step: int,
        states: Mapping[str, TrainState],
        older: Sequence[Mapping[str, Params]] = (),
        earlier: Mapping[str, Params] | None = None,
    ) -> None:
        lagging = {
            f"{name}.lag{len(older) - n}": one[name] for n, one in enumerate(older) for name in one
        }
        moments = {f"{name}.optimizer": state.optimizer._asdict() for name, state in states.items()}
        self._save(
            step,
            {name: state.params for name, state in states.items()}
            | moments
            | lagging
            | dict(earlier or {}),
        )

    def _save(self, step: int, items: Mapping[str, Any]) -> None:
        """Returns once the arrays are off the devices."""
        holders = _holders(items)
        if hosts.index() not in holders:
            return
        self._writer = self._writer or _writer(holders)
        self.wait()
        self._before_save()
        if len(holders) == 1 < jax.process_count():  # Orbax takes such arrays for a mistake.
            items = jax.device_get(dict(items))
        saves = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        with self._explained():
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(dict(items)))
            if not in_bucket(self._folder):
                _check_room(next(one for one in self._folder.parents if one.exists()), size)
            self._writer.save(
                self._folder / str(step), args=ocp.args.Composite(**saves), force=True
            )

    def wait(self) -> None:
        with self._explained():
            if self._writer:
                self._writer.wait_until_finished()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            full = "No space left" in str(error) or "quota" in str(error).lower()
            said = re.search(r"File too large|Permission denied|Read-only file system", str(error))
            cause = (
                "the disk is full"
                if full
                else said[0]
                if said
                else " ".join(str(error).split())[:300]
            )
            raise UserError(
                f"Cannot write a checkpoint in {self._folder}: {cause}. "
                f"Those of steps {self.steps()} are whole, and the same command resumes."
            ) from error

    def state(self, step: int, name: str, layout: TrainState) -> TrainState:
        moments = self.weights(step, f"{name}.optimizer", layout.optimizer._asdict())
        return TrainState(
            self.weights(step, name, layout.params), type(layout.optimizer)(**moments)
        )

    def older(
        self, step: int, lag: int, layouts: Mapping[str, Params], dtype: Any
    ) -> list[Mapping[str, Params]]:
        """The weights that later steps sample from, oldest first."""
        layouts = jax.tree.map(lambda leaf: leaf.update(dtype=dtype), dict(layouts))
        return [
            {name: self.weights(step, f"{name}.lag{n}", layout) for name, layout in layouts.items()}
            for n in range(lag, 0, -1)
        ]

    def weights(self, step: int, name: str, layout: Params) -> Params:
        path = self._folder / str(step) / name
        if hosts.index() not in (holders := _holders(layout)):
            return layout
        try:
            with ocp.StandardCheckpointer(multiprocessing_options=_among(holders)) as orbax:
                return orbax.restore(path, layout)
        except Exception as error:
            causes = " ".join(map(str, (error, error.__cause__)))
            if passing := re.search(_NO_DAMAGE, causes):
                raise UserError(f"Cannot read {path} now: {passing[0][:200]}") from error
            others = [other for other in self.steps() if other != step]
            raise Damaged(
                f"The checkpoint {path} is damaged or incomplete. --step can take {others}."
            ) from error

    def holds(self, step: int, name: str) -> bool:
        return (self._folder / str(step) / name).exists()

    def set_aside(self, step: int) -> epath.Path:
        path = self._folder / str(step)
        names = (path.with_name(f"{step}.damaged-{number}") for number in itertools.count(1))
        target = next(name for name in names if not name.exists())
        _move(path, target)
        return target

    def prune(self, keep: Collection[int]) -> None:
        for step in set(self.steps()) - set(keep):
            path = self._folder / str(step)
            # The first stroke makes it no checkpoint, in case the rest is cut short.
            if in_bucket(path):
                (path / _INDEX).unlink()
            else:
                path = path.rename(self._folder / f"{step}.deleted")
            path.rmtree()

    def clear(self) -> None:
        self._folder.rmtree(missing_ok=True)


def _holders(tree: Any) -> tuple[int, ...]:
    """Hosts that only sample take no part in a checkpoint."""
    return hosts.of(jax.tree.leaves(tree)[0].sharding.mesh)


def _among(holders: Sequence[int]) -> Any:
    some = set(holders) if len(holders) < jax.process_count() else None
    return ocp.options.MultiprocessingOptions(active_processes=some)


def _writer(holders: Sequence[int]) -> Any:
    among, registry = _among(holders), ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add(
        None, ocp.args.StandardSave, ocp.StandardCheckpointHandler(multiprocessing_options=among)
    )
    options = ocp.CompositeOptions(multiprocessing_options=among)
    handler = ocp.CompositeCheckpointHandler(composite_options=options, handler_registry=registry)
    return ocp.AsyncCheckpointer(handler, multiprocessing_options=among)


def _move(source: epath.Path, target: epath.Path) -> None:
    """A bucket can rename only one object at a time."""
    if in_bucket(source) and source.is_dir():
        for entry in entries(source):
            _move(entry, target / entry.name)
    else:
        source.rename(target)


def _left_by_a_crash(path: epath.Path) -> bool:
    """A save or a removal that was cut short, and never a folder that a user has set aside."""
    if in_bucket(path) and path.name.isdecimal():
        return not all((path / name).exists() for name in (_MARK, _INDEX))
    return bool(re.fullmatch(r"\d+\.(deleted|orbax-checkpoint-tmp.*)", path.name))


def _check_room(folder: epath.Path, size: int) -> None:
    """Asked first, as orbax meets a full disk with pages of tracebacks."""
    total, _, free = shutil.disk_usage(folder)
    if total and free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
