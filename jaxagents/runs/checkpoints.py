"""Writes orbax checkpoints in the background, to a file system or a bucket, and reads them.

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

from jaxagents.config.roles import START, WeightsName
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


def train_state_items(name: str, state: TrainState) -> dict[str, Any]:
    """Returns the items of a checkpoint for one set of weights that is being trained."""
    moments = _as_dicts(state.optimizer)
    return {name: state.params} | ({f"{name}.optimizer": moments} if moments else {})


def _as_dicts(node: Any) -> Any:
    """Returns an optimizer's state as nested dicts, without the links of its chain that hold none.

    AdamW's is so `count`, `mu` and `nu`, whatever is chained before or after it.
    """
    if not isinstance(node, tuple | dict):
        return node
    is_chain = type(node) is tuple
    children: Any = dict(enumerate(node)) if is_chain else node
    if hasattr(node, "_asdict"):
        children = node._asdict()
    kept = {str(key): _as_dicts(child) for key, child in children.items() if jax.tree.leaves(child)}
    return next(iter(kept.values())) if is_chain and len(kept) == 1 else kept


class Checkpoints:
    """Holds a folder of checkpoints, one for each saved step. Each has items, by their names."""

    def __init__(self, folder: epath.Path, before_save: Callable[[], None]) -> None:
        self._folder = folder if in_bucket(folder) else folder.resolve()
        self._before_save = before_save
        self._writer: Any = None
        filter_noise()

    def steps(self) -> list[int]:
        """Returns the steps whose save came to an end. Only reading shows if one is intact."""
        # On a disk a folder is renamed once whole. A bucket cannot do that, and gets a mark.
        named = (path for path in entries(self._folder) if path.name.isdecimal())
        return sorted(int(path.name) for path in named if not _left_by_a_crash(path))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Encloses all saves. The last one is whole when this ends."""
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
        """Starts to write step 0, which holds each model's whole weights."""
        self.save(0, {WeightsName.of(START, key): params for key, params in starts.items()})

    def start(self, key: str, layout: Params) -> Params:
        """Returns one model's weights at step 0."""
        return self.weights(0, WeightsName.of(START, key), layout)

    def save(self, step: int, items: Mapping[str, Any]) -> None:
        """Starts to write a step's items, and returns once their arrays are off the devices."""
        items = {str(name): tree for name, tree in items.items()}
        holders = _holders(items)
        if hosts.index() not in holders:
            return
        self._writer = self._writer or _writer(holders)
        self.wait()
        self._before_save()
        if len(holders) == 1 < jax.process_count():  # Orbax takes such arrays for a mistake.
            items = jax.device_get(items)
        saves = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        with self._explained():
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(items))
            if not in_bucket(self._folder):
                _check_room(next(above for above in self._folder.parents if above.exists()), size)
            self._writer.save(
                self._folder / str(step), args=ocp.args.Composite(**saves), force=True
            )

    def wait(self) -> None:
        """Waits until the last save is whole."""
        with self._explained():
            if self._writer:
                self._writer.wait_until_finished()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            known = re.search(r"File too large|Permission denied|Read-only file system", str(error))
            cause = known[0] if known else " ".join(str(error).split())[:300]
            if "No space left" in str(error) or "quota" in str(error).lower():
                cause = "the disk is full"
            raise UserError(
                f"Cannot write a checkpoint in {self._folder}: {cause}. "
                f"Those of steps {self.steps()} are whole, and the same command resumes."
            ) from error

    def train_state(self, step: int, name: str, layout: TrainState) -> TrainState:
        """Returns the weights and the optimizer's state that `train_state_items` stored."""
        leaves, structure = jax.tree.flatten(layout.optimizer)
        if leaves:
            stored = self.weights(step, f"{name}.optimizer", _as_dicts(layout.optimizer))
            # Dicts sort their keys, so the stored leaves come in another order.
            order = jax.tree.leaves(_as_dicts(jax.tree.unflatten(structure, range(len(leaves)))))
            by_index = dict(zip(order, jax.tree.leaves(stored), strict=True))
            leaves = [by_index[index] for index in range(len(leaves))]
        optimizer = jax.tree.unflatten(structure, leaves)
        return TrainState(self.weights(step, name, layout.params), optimizer)

    def weights(self, step: int, name: str, layout: Params) -> Params:
        """Returns one item, sharded as `layout` says. A host with no part of it gets `layout`."""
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
        """Returns whether a step has an item of this name."""
        return (self._folder / str(step) / name).exists()

    def set_aside(self, step: int) -> epath.Path:
        """Renames a damaged step, so that it is no checkpoint any more, and returns its path."""
        path = self._folder / str(step)
        names = (path.with_name(f"{step}.damaged-{number}") for number in itertools.count(1))
        target = next(name for name in names if not name.exists())
        _move(path, target)
        return target

    def prune(self, keep: Collection[int]) -> None:
        """Deletes every step but those to `keep`."""
        for step in set(self.steps()) - set(keep):
            path = self._folder / str(step)
            # The first stroke makes it no checkpoint, in case the rest is cut short.
            if in_bucket(path):
                (path / _INDEX).unlink()
            else:
                path = path.rename(self._folder / f"{step}.deleted")
            path.rmtree()

    def clear(self) -> None:
        """Deletes every step."""
        self._folder.rmtree(missing_ok=True)


def _holders(tree: Any) -> tuple[int, ...]:
    """Returns the hosts that hold these arrays. Those that only sample take no part."""
    return hosts.of(jax.tree.leaves(tree)[0].sharding.mesh)


def _among(holders: Sequence[int]) -> Any:
    active = set(holders) if len(holders) < jax.process_count() else None
    return ocp.options.MultiprocessingOptions(active_processes=active)


def _writer(holders: Sequence[int]) -> Any:
    among, registry = _among(holders), ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add(
        None, ocp.args.StandardSave, ocp.StandardCheckpointHandler(multiprocessing_options=among)
    )
    options = ocp.CompositeOptions(multiprocessing_options=among)
    handler = ocp.CompositeCheckpointHandler(composite_options=options, handler_registry=registry)
    return ocp.AsyncCheckpointer(handler, multiprocessing_options=among)


def _move(source: epath.Path, target: epath.Path) -> None:
    """Renames a folder. A bucket can rename only one object at a time."""
    if in_bucket(source) and source.is_dir():
        for entry in entries(source):
            _move(entry, target / entry.name)
    else:
        source.rename(target)


def _left_by_a_crash(path: epath.Path) -> bool:
    """Returns whether this is a save or a removal that was cut short, and no user's own folder."""
    if in_bucket(path) and path.name.isdecimal():
        return not all((path / name).exists() for name in (_MARK, _INDEX))
    return bool(re.fullmatch(r"\d+\.(deleted|orbax-checkpoint-tmp.*)", path.name))


def _check_room(folder: epath.Path, size: int) -> None:
    """Refuses a save that cannot fit, as orbax meets a full disk with pages of tracebacks."""
    total, _, free = shutil.disk_usage(folder)
    if total and free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
