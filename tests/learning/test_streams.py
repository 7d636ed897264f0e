import threading

from jaxagents.learning.streams import in_streams, stream_count
from jaxagents.model.sharding import make_mesh


def test_items_alternate_between_two_threads_and_keep_their_order():
    caller = threading.get_ident()

    def where(stream, item):
        return item, stream, threading.get_ident() == caller

    assert in_streams(where, iter("abc"), 2) == [("a", 0, True), ("b", 1, False), ("c", 0, True)]
    assert in_streams(where, iter("ab"), 1) == [("a", 0, True), ("b", 0, True)]


def test_devices_that_exchange_data_get_one_stream():
    assert [stream_count(make_mesh(fsdp=size)) for size in (1, 2)] == [2, 1]
