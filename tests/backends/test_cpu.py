import threading

import jax.numpy as jnp

from jaxagents.backends.cpu.backend import Cpu
from jaxagents.backends.cpu.streams import TwoStreams
from jaxagents.learning.streams import Stream
from jaxagents.models.sharding import make_mesh


def test_items_alternate_between_two_threads_and_keep_their_order():
    caller = threading.get_ident()

    def where(item):
        return item, threading.get_ident() == caller

    assert TwoStreams().map(where, iter("abc")) == [("a", True), ("b", False), ("c", True)]
    assert Stream().map(where, iter("ab")) == [("a", True), ("b", True)]


def test_the_kept_gradient_carries_nothing_into_the_next_sum():
    streams = TwoStreams()

    def total(*items):
        def add(grads, item):
            return {"w": grads["w"] + item}, item

        return float(streams.sum(add, items, lambda: {"w": jnp.zeros(())})[0]["w"])

    assert [total(1, 2, 4), total(8), total(16, 32)] == [7, 8, 48]


def test_devices_that_exchange_data_get_one_stream():
    assert [type(Cpu().stream(make_mesh(fsdp=size))) for size in (1, 2)] == [TwoStreams, Stream]
