"""Several hosts. Each rolls out its share of the tasks, and then all of them know every tree.

From there on they compute the same credit and the same packs, so groups, divisors, metrics and
shapes agree with no further talk. The update is one global program.
"""

import json
import os
import threading
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.runner import Rollout, roll_out
from jaxagents.training.wire import from_wire, to_wire
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Tree

T = TypeVar("T")

_HEARTBEAT_SECONDS = 60
_POLL_SECONDS = 5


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


def is_first() -> bool:
    """The first host alone writes logs."""
    return jax.process_index() == 0


def share(value: Any) -> list[Any]:
    """Every host's JSON value. It returns once all hosts have called it."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(zlib.compress(json.dumps(value).encode(), 1), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    # Few sizes, as each one is a compiled program.
    room = 4096
    while room < sizes.max():
        room *= 4
    rows = multihost_utils.process_allgather(np.pad(data, (0, room - len(data))))
    return [
        json.loads(zlib.decompress(row[:n].tobytes())) for row, n in zip(rows, sizes, strict=True)
    ]


def broadcast(array: np.ndarray, source: int) -> np.ndarray:
    """The float32 array of host `source`. The others give one of its shape."""
    # It travels as a sum with zeros, which keeps every bit of an integer.
    bits = multihost_utils.broadcast_one_to_all(array.view(np.int32), index() == source)
    return bits.view(np.float32)


def patiently(work: Callable[[], T]) -> T:
    """Does this host's `work`, which must use no collective, and waits for every other host's.

    A collective times out if a host comes an hour late. So the work has a thread of its own, and
    the hosts meet every few seconds until all are done or one has failed.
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
    share(None)


def agree(**values: Any) -> None:
    """Hosts that read different files would train on nonsense, or wait for each other for ever."""
    first, *others = share(values)
    if differing := [name for name in first if any(own[name] != first[name] for own in others)]:
        raise UserError(f"The hosts see different {' and '.join(differing)}.")


def roll_out_together(
    rollout_config: RolloutConfig,
    engine: Engine,
    rollouts: Sequence[Rollout],
    on_episode: Callable[[], None] = lambda: None,
) -> list[Tree]:
    count = jax.process_count()
    mine = roll_out(rollout_config, engine, rollouts[jax.process_index() :: count], on_episode)
    if count == 1:
        return mine
    # A host reads back its own trees too, so that a credit rule sees the same on every host.
    shares = share([to_wire(tree) for tree in mine])
    return [from_wire(shares[n % count][n // count], seed.task) for n, seed in enumerate(rollouts)]
