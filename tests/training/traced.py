"""Credit rules for the hosts' tests. Under $TRACE, importing this notes when the devices work."""

import os
import time
from pathlib import Path

import jax

from jaxagents import needs
from jaxagents.credit.backward import backward
from jaxagents.learning.learner import Learner
from jaxagents.sampling.replica import Replica
from jaxagents.support.files import append_line


@needs("critic")
def by_text(batch):
    """It declares no reach, and reads the text and the values of every tree."""
    mean = sum(len(call.reply.text) + batch.values[call][0] for call in batch.calls) / len(
        batch.calls
    )
    return {call: (len(call.reply.text) - mean) / 9 for call in batch.calls}


@needs(reach="numbers")
def traced_backward(batch):
    return backward(batch)


def trace(kind, name):
    method = getattr(kind, name)

    def noting(*arguments):
        start = time.time()
        result = jax.block_until_ready(method(*arguments))
        span = {"name": name, "host": jax.process_index(), "start": start, "end": time.time()}
        append_line(Path(os.environ["TRACE"]), span)
        return result

    setattr(kind, name, noting)


if "TRACE" in os.environ and jax.process_count() > 1:
    trace(Learner, "gradient")
    trace(Replica, "_decode")
