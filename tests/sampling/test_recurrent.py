"""Recurrent states in the prefix cache."""

import pytest

from jaxagents.types.engine import Request
from tests.checkpoints import reference_model, write_checkpoint
from tests.sampling.test_sampler import (
    PAGE,
    assert_scored_as_by_transformers,
    complete,
    make_sampler,
    uneven_requests,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


def checked(folder, sampler, requests):
    before = sampler.counts["prefilled"]
    completions = complete(sampler, requests)
    assert_scored_as_by_transformers(reference_model(folder), requests, completions)
    return completions, sampler.counts["prefilled"] - before


def test_a_branch_starts_from_its_parents_state(folder):
    sampler, stem = make_sampler(folder, path="paged", decode_rows=(8,)), tuple(range(12 * PAGE))
    prompts = [(*stem, n, n, n) for n in (1, 1, 2, 2, 3, 3)]
    requests = [Request(prompt, 3, seed) for seed, prompt in enumerate(prompts)]
    assert checked(folder, sampler, requests)[1] == len(stem) + 3 * 2
    assert checked(folder, sampler, [Request((*stem, 4, 4), 3), requests[0]])[1] == 1
    # A new fork in an old prompt has no state yet, and then keeps one.
    forks = [Request((*stem[: 5 * PAGE], n, n), 3) for n in (200, 201)]
    assert [checked(folder, sampler, [one])[1] for one in forks] == [5 * PAGE + 1, 1]


def test_a_conversation_goes_on_from_the_turn_before(folder):
    sampler, context = make_sampler(folder, path="paged", decode_rows=(8,)), ()
    for turn in range(8):
        request = Request((*context, *range(turn, turn + 11)), 6, turn, ignore_eos=True)
        (done,), prefilled = checked(folder, sampler, [request])
        assert prefilled < 11 + 6 + PAGE
        context = (*request.prompt, *done.ids)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["tiled", "paged"])
def test_more_calls_than_there_are_states_and_pages(folder, path):
    sampler = make_sampler(folder, path=path, decode_rows=(4,), pool_tokens=320)
    checked(folder, sampler, uneven_requests(60, seed=1))
