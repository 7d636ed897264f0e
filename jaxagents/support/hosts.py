"""What the hosts of a job tell each other.

It goes through JAX's coordinator and not through the devices, which go on decoding while a host
waits. All hosts of an exchange must come to their exchanges in the same order.
"""

import json
import os
import threading
import time
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

import jax
import numpy as np
from etils import epath
from jax._src.distributed import global_state  # JAX has no public way to its key-value store.
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxagents.types.errors import UserError

T = TypeVar("T")

_HEARTBEAT_SECONDS = 60
_POLL_SECONDS = 5
_WAIT_MILLISECONDS = 2000
_KEYS = "jaxagents"

_rounds = Counter[str]()
traffic = {"bytes": 0.0, "seconds": 0.0}
"""What this host has received from others, and how long it has waited for them."""


def connect() -> None:
    """Joins the other processes. JAX finds them by itself under Slurm and on Cloud TPU."""
    count, own = (os.environ.get(f"JAXAGENTS_{name}") for name in ("PROCESSES", "PROCESS_ID"))
    # SIGTERM must reach our handler, which saves, and not JAX's.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            num_processes=int(count) if count else None,
            process_id=int(own) if own else None,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Cannot join the other hosts: {error}") from error


def index() -> int:
    return jax.process_index()


def is_alone() -> bool:
    return jax.process_count() == 1


def is_first() -> bool:
    """The first host alone writes logs."""
    return jax.process_index() == 0


def of(mesh: Mesh) -> tuple[int, ...]:
    """The hosts that hold a mesh's devices."""
    return tuple(sorted({device.process_index for device in mesh.devices.flat}))


def share(value: Any, among: Sequence[int] | None = None) -> list[Any]:
    """The JSON value of every host, or of those `among`. It returns once all have given one."""
    members = tuple(range(jax.process_count()) if among is None else among)
    if len(members) == 1:
        return [value]
    name = f"{members[0]}-{members[-1]}"
    _rounds[name] += 1
    _put(f"{name}/{_rounds[name]}/{index()}", value)
    values = [_get(f"{name}/{_rounds[name]}/{host}", own=host == index()) for host in members]
    # All have come to this round, so all have read the one before.
    _client().key_value_delete(f"{_KEYS}/{name}/{_rounds[name] - 1}/{index()}")
    return values


def send(outgoing: Mapping[int, Any], senders: Collection[int]) -> dict[int, Any]:
    """Gives JSON values to single hosts, and returns what `senders` gave this one. All call it."""
    _rounds["sent"] += 1
    prefix, received = f"sent/{_rounds['sent']}", {}
    for host, value in outgoing.items():
        _put(f"{prefix}/{index()}-{host}", value)
    for host in senders:
        received[host] = _get(key := f"{prefix}/{host}-{index()}")
        _client().key_value_delete(f"{_KEYS}/{key}")
    return received


def announce_failure(cause: str) -> None:
    """So that the others stop at once, and not only when this host's heartbeat is missed."""
    with suppress(jax.errors.JaxRuntimeError):
        _client().key_value_set(f"{_KEYS}/failed/{index()}", f"Host {index()} failed: {cause}")


def _client() -> Any:
    return global_state.client


def _put(key: str, value: Any) -> None:
    _client().key_value_set_bytes(f"{_KEYS}/{key}", zlib.compress(json.dumps(value).encode(), 1))


def _get(key: str, own: bool = False) -> Any:
    start = time.perf_counter()
    while True:
        try:
            data = _client().blocking_key_value_get_bytes(f"{_KEYS}/{key}", _WAIT_MILLISECONDS)
            break
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise UserError("The first host cannot be reached.") from error
        for _, cause in _client().key_value_dir_get(f"{_KEYS}/failed"):
            raise UserError(cause)
    traffic["seconds"] += time.perf_counter() - start
    traffic["bytes"] += 0 if own else len(data)
    return json.loads(zlib.decompress(data))


def broadcast(array: np.ndarray, source: int) -> np.ndarray:
    """The float32 array of host `source`. The others give one of its shape."""
    # It travels as a sum with zeros, which keeps every bit of an integer.
    bits = multihost_utils.broadcast_one_to_all(array.view(np.int32), index() == source)
    return bits.view(np.float32)


def patiently(work: Callable[[], T]) -> T:
    """Does this host's `work`, which must tell them nothing, and waits for every other host's.

    The work has a thread of its own, and the hosts
    meet every few seconds until all are done or one has failed.
    """
    if jax.process_count() == 1:
        return work()
    result = Future[T]()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while True:
        done = bool(wait([result], _POLL_SECONDS).done)
        error = result.exception() if done else None
        states = share({"done": done, "error": error and (str(error) or repr(error))})
        if error or all(state["done"] and not state["error"] for state in states):
            return result.result()
        for host, state in enumerate(states):
            if state["error"]:
                raise UserError(f"Host {host} failed: {state['error']}")


def meet() -> None:
    """The first host leaves last, as the others' messages go through it."""
    share(None)
    if jax.process_count() > 1:
        send({}, range(1, jax.process_count())) if is_first() else send({0: None}, ())


def see_one_folder(folder: str) -> bool:
    """Says whether every host finds, in its `folder`, a file that the first writes in its own."""
    mark = epath.Path(folder) / share(f".shared-{uuid.uuid4().hex}")[0]
    if is_first():
        with suppress(OSError):  # Then no host finds it.
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.write_text("")
    meet()
    found = share(mark.exists())
    if is_first() and found[0]:
        mark.unlink()
    return all(found)


def agree(**values: Any) -> None:
    """Hosts that read different files would train on nonsense, or wait for each other for ever."""
    first, *others = share(values)
    if differing := [name for name in first if any(own[name] != first[name] for own in others)]:
        raise UserError(f"The hosts see different {' and '.join(differing)}.")
