import asyncio
import threading

import pytest

from jaxagents.retrieval.batching import BatchedSearch
from jaxagents.types.tree import Passage


class Echo:
    """Answers a query with itself, but fails on "fail" and holds any batch that has "hang"."""

    def __init__(self):
        self.batches = []
        self.release = threading.Event()

    def search(self, queries, k):
        self.batches.append(list(queries))
        if "hang" in queries:
            self.release.wait()
        if "fail" in queries:
            raise OSError("the search failed")
        return [echo(query, k) for query in queries]


def echo(query, k=1):
    return [Passage(query, "")] * k


@pytest.fixture
def retriever():
    retriever = Echo()
    yield retriever
    retriever.release.set()


def together(search, requests):
    async def episode(number, queries, k):
        for _ in range(number % 4):  # Episodes reach their searches a few turns apart.
            await asyncio.sleep(0)
        return await search(queries, k)

    async def run():
        episodes = (episode(number, *request) for number, request in enumerate(requests))
        return await asyncio.gather(*episodes, return_exceptions=True)

    return asyncio.run(run())


def test_concurrent_episodes_share_one_search(retriever):
    found = together(BatchedSearch(retriever), [([f"q{n}", "shared"], 1) for n in range(8)])
    assert found == [[echo(f"q{n}"), echo("shared")] for n in range(8)]
    assert [len(batch) for batch in retriever.batches] == [9]


def test_batches_are_bounded_and_keep_each_k(retriever):
    requests = [(list("abcde"), 1), ([], 1), (["a"], 2)]
    found = together(BatchedSearch(retriever, batch_size=2), requests)
    assert found == [[echo(query) for query in "abcde"], [], [echo("a", 2)]]
    assert max(map(len, retriever.batches)) == 2


def test_the_cache_outlives_loops_and_forgets_the_least_used(retriever):
    search = BatchedSearch(retriever, cache_size=2)
    for query in "abacab":
        [hits] = asyncio.run(search([query], 1))
        assert hits == echo(query)
        hits.clear()  # A team may change its list.
    assert retriever.batches == [["a"], ["b"], ["c"], ["b"]]


def test_a_failing_query_fails_only_its_episode_and_is_not_remembered(retriever):
    search = BatchedSearch(retriever)
    failed, *others = together(search, [(["q1", "fail"], 1)] + [([f"q{n}"], 1) for n in range(40)])
    assert isinstance(failed, OSError)
    assert others == [[echo(f"q{n}")] for n in range(40)]
    retriever.search = lambda queries, k: [echo("recovered")]
    assert asyncio.run(search(["fail"], 1)) == [echo("recovered")]


@pytest.mark.parametrize(
    ("one_at_a_time", "batches"),
    [(True, [["hang"], ["a", "b"]]), (False, [["hang"], ["a"], ["b"]])],
)
def test_a_query_under_way_is_not_sent_again_and_others_may_wait_for_it(
    retriever, one_at_a_time, batches
):
    retriever.one_at_a_time = one_at_a_time
    search, queries = BatchedSearch(retriever), ["hang", "a", "hang", "b"]

    async def run():
        episodes = []
        for query in queries:
            episodes.append(asyncio.create_task(search([query], 1)))
            for _ in range(50):  # Enough turns for a batch to leave.
                await asyncio.sleep(0)
        retriever.release.set()
        return await asyncio.gather(*episodes)

    assert asyncio.run(run()) == [[echo(query)] for query in queries]
    assert sorted(retriever.batches) == sorted(batches)


def test_one_episode_giving_up_leaves_a_shared_query_to_the_other(retriever):
    search = BatchedSearch(retriever)

    async def run():
        first, second = (asyncio.create_task(search(["hang"], 1)) for _ in range(2))
        while not retriever.batches:
            await asyncio.sleep(0.001)
        first.cancel()
        retriever.release.set()
        return await second

    assert asyncio.run(run()) == [echo("hang")]


def test_a_retriever_that_drops_a_query_is_an_error(retriever):
    retriever.search = lambda queries, k: []
    with pytest.raises(RuntimeError, match="0 lists of hits"):
        asyncio.run(BatchedSearch(retriever)(["a", "b"], 1))
