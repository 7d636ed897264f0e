from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxagents.errors import UserError
from jaxagents.generation import Choices, Request
from jaxagents.model.sharding import make_mesh
from jaxagents.rollout.chat import Chat
from jaxagents.rollout.vocabulary import Vocabulary
from jaxagents.sampling import kernels
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.pool import REPLY_CHUNK
from jaxagents.sampling.replica import SamplerSettings
from jaxagents.sampling.sampler import Sampler
from tests.checkpoints import (
    END,
    FAMILIES,
    VOCAB,
    load,
    reference_logits,
    reference_model,
    write_checkpoint,
)


def make_sampler(folder, mesh=(1, 1, 1), **settings):
    arch, params = load(folder, make_mesh(*mesh))
    small = SamplerSettings(arch, VOCAB, (END,), 160, jnp.float32, 1024, (8, 16), (64,), 4)
    sampler = Sampler(replace(small, **settings), make_mesh(*mesh))
    sampler.publish("policy", params)
    return sampler


def complete(sampler, requests):
    done = {}
    for request in requests:
        sampler.submit(request)
    for _ in range(10_000):
        done.update(sampler.advance())
        if len(done) == len(requests):
            return [done[request] for request in requests]
    raise AssertionError("the sampler is stuck")


def uneven_requests(count, seed=0):
    """Prompts that share prefixes of many lengths, with replies of many lengths."""
    rng = np.random.default_rng(seed)
    stems = rng.integers(0, 256, (3, 100)).tolist()
    return [
        Request(
            (*stems[n % 3][: rng.integers(1, 100)], *rng.integers(0, 256, n % 5).tolist()),
            max_tokens=int(rng.integers(1, 20)),
            seed=n,
            temperature=(0.5, 1.0)[n % 2],
            family=n % 3,
        )
        for n in range(count)
    ]


def assert_scored_as_by_transformers(model, requests, completions):
    for request, done in zip(requests, completions, strict=True):
        logits = reference_logits(model, [*request.prompt, *done.ids])[len(request.prompt) - 1 : -1]
        expected = log_softmax(logits[:, :VOCAB] / request.temperature, axis=-1)
        np.testing.assert_allclose(
            done.log_probs, expected[range(len(done.ids)), done.ids], atol=1e-4
        )


def greedy_reference(folder, prompt, length, **options):
    import torch

    ids = torch.tensor([prompt])
    out = reference_model(folder).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, do_sample=False, **options
    )
    return out[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_replies_match_transformers(family, tmp_path):
    write_checkpoint(tmp_path, family)
    prompt = tuple(range(40, 80))
    (done,) = complete(make_sampler(tmp_path), [Request(prompt, 24, temperature=0)])
    no_token = list(range(VOCAB, VOCAB + 4))
    assert done.ids == greedy_reference(tmp_path, prompt, 24, suppress_tokens=no_token)


def test_the_greedy_reply_of_smollm2_matches_transformers(smollm):
    chat = Chat(Vocabulary(smollm))
    prompt = chat.prompt([("user", ("Name three rivers of Europe.",))], 64, template={}).ids
    sampler = make_sampler(smollm, vocab=chat.vocabulary.size, stop_ids=chat.vocabulary.stop_ids)
    (done,) = complete(sampler, [Request(prompt, 20, temperature=0)])
    assert done.ids == greedy_reference(smollm, prompt, 20)


@pytest.mark.parametrize("mesh", [(1, 1, 1), (2, 1, 2), (1, 1, 4)])
def test_log_probs_match_transformers_under_continuous_batching(checkpoint, mesh):
    requests = uneven_requests(40)
    completions = complete(make_sampler(checkpoint, mesh), requests)
    assert_scored_as_by_transformers(reference_model(checkpoint), requests, completions)


def test_long_replies_that_start_at_different_times_match_transformers(checkpoint):
    # Rows cross the chunks of their replies at different steps, and one prompt is a lone token.
    requests = [
        Request(tuple(range(1 + 4 * n)), 1 + (37 * n + 96) % 100, seed=n, ignore_eos=True)
        for n in range(14)
    ]
    completions = complete(make_sampler(checkpoint, decode_rows=(8,)), requests)
    assert max(len(done.ids) for done in completions) > 3 * REPLY_CHUNK
    assert_scored_as_by_transformers(reference_model(checkpoint), requests, completions)


def test_more_calls_than_the_pool_holds_finish_with_the_same_replies(checkpoint):
    requests = uneven_requests(60, seed=1)
    cramped = complete(make_sampler(checkpoint, pool_tokens=160), requests)
    assert_scored_as_by_transformers(reference_model(checkpoint), requests, cramped)
    roomy = complete(make_sampler(checkpoint), requests)
    assert [done.ids for done in cramped] == [done.ids for done in roomy]


def test_a_shared_prefix_is_prefilled_once(checkpoint):
    sampler, stem = make_sampler(checkpoint), tuple(range(100))
    complete(sampler, [Request((*stem, n, n), 4, seed=n) for n in range(24)])
    assert sampler.counts["prefilled"] == 100 + 24


def test_a_conversation_of_ten_turns_computes_each_token_once(checkpoint):
    sampler, context, model = make_sampler(checkpoint), (), reference_model(checkpoint)
    for turn in range(10):
        request = Request((*context, *range(turn, turn + 7)), 6, seed=turn, ignore_eos=True)
        (done,) = complete(sampler, [request])
        assert_scored_as_by_transformers(model, [request], [done])
        context = (*request.prompt, *done.ids)
    assert sampler.counts["prefilled"] + sampler.counts["decoded"] == len(context) - 1


def test_caches_follow_their_weights(checkpoint):
    _, params = load(checkpoint)
    changed = jax.tree.map(lambda leaf: leaf * 1.1, params)
    request = Request(tuple(range(50)), 8, temperature=0)
    sampler, fresh = make_sampler(checkpoint), make_sampler(checkpoint)
    sampler.publish("frozen", params)
    (before,) = complete(sampler, [request])
    for one in (sampler, fresh):
        one.publish("policy", changed)
    policy, frozen = complete(sampler, [request, replace(request, weights="frozen")])
    assert frozen == before
    assert policy == complete(fresh, [request])[0] != before


@pytest.mark.parametrize(
    ("draws", "limit", "length", "cut"),
    [([7, 106], 4, 2, False), ([7, 8, 9, 1], 4, 4, False), ([7, 8, 9, 10], 4, 4, True)],
)
def test_a_stop_in_the_last_slot_is_no_cut(draws, limit, length, cut):
    call = LiveCall(Request((5,), limit), np.arange(limit))
    call.extend(draws, [0.0] * len(draws), [0.0] * len(draws), (1, 106))
    assert (call.finished, len(call.completion.ids), call.completion.cut) == (True, length, cut)


def test_every_stop_id_ends_a_reply(checkpoint):
    request = Request((2, 5, 2, 6), 4, seed=3)
    (free,) = complete(make_sampler(checkpoint), [request])
    assert len(set(free.ids)) == 4
    stops = (free.ids[3], free.ids[1], 2)  # An end id in the prompt stops nothing.
    (stopped,) = complete(make_sampler(checkpoint, stop_ids=stops), [request])
    assert (stopped.ids, stopped.cut) == (free.ids[:2], False)


def test_a_stop_string_cuts_the_reply_where_it_ends(checkpoint):
    request = Request(tuple(range(9)), 12, seed=3, ignore_eos=True)
    sampler = make_sampler(checkpoint)
    (free,) = complete(sampler, [request])
    stopping = replace(request, stop_at=lambda ids: 6 if len(ids) >= 6 else None)
    (stopped,) = complete(sampler, [stopping])
    assert (stopped.ids, len(stopped.log_probs), stopped.cut) == (free.ids[:6], 6, False)


def test_choices_are_drawn_as_often_as_their_log_probs_say(checkpoint):
    choices = Choices(((10,), (10, 11), (12, 13, 14)), 2, separator=1, end=END)
    requests = [Request((4, 5), 8, n, temperature=3.0, choices=choices) for n in range(1200)]
    completions = complete(make_sampler(checkpoint), requests)
    chance = {choices.picked(done.ids): np.exp(sum(done.log_probs)) for done in completions}
    assert set(chance) == {(a, b) for a in range(3) for b in range(3) if a != b}
    assert sum(chance.values()) == pytest.approx(1, abs=1e-5)
    for picked, count in Counter(choices.picked(done.ids) for done in completions).items():
        assert count / 1200 == pytest.approx(chance[picked], abs=0.04)


def test_draws_invert_the_distribution_function():
    logits = np.random.default_rng(0).normal(size=103).astype(np.float32)
    logits[[0, 50, 101, 102]] = -1e30
    uniforms = np.array([0, *(np.arange(4000) + 0.5) / 4000, 1 - 2**-24], np.float32)
    drawn = np.asarray(jax.jit(kernels.draw)(np.tile(logits, (len(uniforms), 1)), uniforms))
    assert (drawn[0], drawn[-1]) == (1, 100)
    shares = np.bincount(drawn[1:-1], minlength=103) / 4000
    np.testing.assert_allclose(shares, np.exp(log_softmax(logits)), atol=3e-4)
    assert shares[50] == 0


def test_a_pool_smaller_than_one_call_is_refused(checkpoint):
    with pytest.raises(UserError, match="pool_tokens"):
        make_sampler(checkpoint, pool_tokens=100)
