"""Lets the hosts of a job wait for each other and exchange values. A host is one JAX process.

JSON values go through the key-value store of JAX's coordinator, which runs on the first host. They
do not go through the devices, which can therefore go on decoding while a host waits. The hosts
that take part in an exchange must all make their exchanges in the same order.
"""

import json
import os
import time
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, TypeVar

import jax
import numpy as np
from etils import epath
from jax._src.distributed import global_state  # JAX has no public way to its key-value store.
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxagents.support.threads import Worker
from jaxagents.types.errors import UserError

T = TypeVar("T")

_LOST_AFTER_SECONDS = 60
_POLL_SECONDS = 5
_WAIT_MILLISECONDS = 2000
_FAILURES = "jaxagents/failed"

_rounds = Counter[str]()
"""Counts the exchanges so far on each channel, so that every exchange has keys of its own."""
traffic = {"bytes": 0.0, "seconds": 0.0}
"""Holds the bytes that this host has received from others, and the seconds it waited for them."""


def connect() -> None:
    """Joins the other hosts. JAX finds them by itself under Slurm and on Cloud TPU."""
    count = os.environ.get("JAXAGENTS_PROCESSES")
    process_id = os.environ.get("JAXAGENTS_PROCESS_ID")
    # SIGTERM must reach our handler, which saves, and not JAX's.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            num_processes=int(count) if count else None,
            process_id=int(process_id) if process_id else None,
            heartbeat_timeout_seconds=_LOST_AFTER_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Cannot join the other hosts: {error}") from error


def index() -> int:
    """Returns this host's number, counted from 0."""
    return jax.process_index()


def is_alone() -> bool:
    """Returns whether this is the job's only host."""
    return jax.process_count() == 1


def is_first() -> bool:
    """Returns whether this is host 0, which alone writes the logs."""
    return jax.process_index() == 0


def of(mesh: Mesh) -> tuple[int, ...]:
    """Returns the hosts that hold a mesh's devices, in order."""
    return tuple(sorted({device.process_index for device in mesh.devices.flat}))


def all_gather(value: Any, among: Sequence[int] | None = None) -> list[Any]:
    """Returns the JSON value that each host gave, in the hosts' order, once all have given one.

    With `among`, only those hosts take part.
    """
    members = range(jax.process_count()) if among is None else among
    if len(members) == 1:
        return [value]
    channel = f"jaxagents/{members[0]}-{members[-1]}"
    _rounds[channel] += 1
    _put(f"{channel}/{_rounds[channel]}/{index()}", value)
    values = [_get(f"{channel}/{_rounds[channel]}/{host}", host) for host in members]
    # All have come to this round, so all have read the one before.
    _store().key_value_delete(f"{channel}/{_rounds[channel] - 1}/{index()}")
    return values


def send(outgoing: Mapping[int, Any], senders: Collection[int]) -> dict[int, Any]:
    """Sends `outgoing[host]` to each such host, and returns what `senders` sent to this one.

    The values are JSON. Every host must call it, even one with nothing to send or receive.
    """
    _rounds["sent"] += 1
    prefix = f"jaxagents/sent/{_rounds['sent']}"
    for host, value in outgoing.items():
        _put(f"{prefix}/{index()}-{host}", value)
    received = {}
    for host in senders:
        received[host] = _get(f"{prefix}/{host}-{index()}", host)
        _store().key_value_delete(f"{prefix}/{host}-{index()}")
    return received


def broadcast(array: np.ndarray, source: int) -> np.ndarray:
    """Returns the float32 array of host `source`. The other hosts pass any array of its shape.

    Unlike the other exchanges, it goes through the devices.
    """
    # It travels as a sum with zeros, which keeps every bit of an integer.
    bits = multihost_utils.broadcast_one_to_all(array.view(np.int32), index() == source)
    return bits.view(np.float32)


def barrier() -> None:
    """Waits until every host has called it."""
    all_gather(None)
    # The first host leaves last. Were it to exit, the others could not finish reading from it.
    if is_first():
        send({}, senders=range(1, jax.process_count()))
    else:
        send({0: None}, senders=())


def with_heartbeat(work: Callable[[], T]) -> T:
    """Does this host's `work`, and returns its result once every host has done its own.

    The work may take any time, and must make no exchange. It runs in a thread, while the hosts tell
    each other every few seconds how they stand. So if one of them fails, all raise its error.
    """
    if is_alone():
        return work()
    worker = Worker()
    result = worker.submit(work)
    worker.close()
    while True:
        is_done = bool(wait([result], _POLL_SECONDS).done)
        error = result.exception() if is_done else None
        states = all_gather({"done": is_done, "error": error and (str(error) or repr(error))})
        if error or all(state["done"] and not state["error"] for state in states):
            return result.result()
        for host, state in enumerate(states):
            if state["error"]:
                raise UserError(f"Host {host} failed: {state['error']}")


def announce_failure(cause: str) -> None:
    """Tells the other hosts that this one has failed, so that they stop at once.

    Otherwise they would wait until JAX takes this host for lost.
    """
    message = f"Host {index()} failed: {cause}"
    with suppress(jax.errors.JaxRuntimeError):
        _store().key_value_set(f"{_FAILURES}/{index()}", message)


def see_one_folder(folder: str) -> bool:
    """Returns whether `folder` is shared: every host finds a file that the first writes in it."""
    marker = epath.Path(folder) / all_gather(f".shared-{uuid.uuid4().hex}")[0]
    if is_first():
        with suppress(OSError):  # Then no host finds it.
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.write_text("")
    barrier()
    is_visible = all_gather(marker.exists())
    if is_first() and is_visible[0]:
        marker.unlink()
    return all(is_visible)


def agree(**values: Any) -> None:
    """Raises a `UserError` that names each of `values` that differs between hosts.

    Hosts that read different files would train on nonsense, or wait for each other for ever.
    """
    first, *others = all_gather(values)
    if differing := [name for name in first if any(other[name] != first[name] for other in others)]:
        raise UserError(f"The hosts see different {' and '.join(differing)}.")


def _store() -> Any:
    return global_state.client


def _put(key: str, value: Any) -> None:
    _store().key_value_set_bytes(key, zlib.compress(json.dumps(value).encode(), 1))


def _get(key: str, sender: int) -> Any:
    """Waits for the value under `key`, unless a host announces a failure first."""
    start = time.perf_counter()
    while True:
        try:
            data = _store().blocking_key_value_get_bytes(key, _WAIT_MILLISECONDS)
            break
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise UserError("The first host cannot be reached.") from error
        for _, cause in _store().key_value_dir_get(_FAILURES):
            raise UserError(cause)
    traffic["seconds"] += time.perf_counter() - start
    traffic["bytes"] += 0 if sender == index() else len(data)
    return json.loads(zlib.decompress(data))
