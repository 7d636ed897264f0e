from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxagents.backends.cpu.attention import REPLY_CHUNK, TiledAttention
from jaxagents.models.kernels import pallas
from jaxagents.models.kernels.plain import PLAIN
from jaxagents.models.kernels.undefined import STAND_INS, marking_undefined
from jaxagents.models.lora import Lora, init_adapter, merged
from jaxagents.models.sharding import heads_axis, make_mesh, replica_shape
from jaxagents.sampling import replica
from jaxagents.sampling.drawing import draw
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.paged_attention import PagedAttention
from jaxagents.sampling.portable_attention import PortableAttention
from jaxagents.sampling.prefix_cache import PrefixCache
from jaxagents.sampling.programs import SamplerSettings
from jaxagents.sampling.sampler import Sampler
from jaxagents.text.chat import Chat
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.engine import Choices, Completion, Request
from jaxagents.types.errors import UserError
from tests.checkpoints import (
    END,
    FAMILIES,
    VOCAB,
    load,
    reference_logits,
    reference_model,
    write_checkpoint,
)

PAGE = 8
KERNELS = {
    "paged": STAND_INS,
    "pallas": marking_undefined(PLAIN._replace(paged=partial(pallas.paged, interpret=True))),
}
on_every_path = pytest.mark.parametrize("path", ["tiled", "paged", "portable"])


def make_sampler(folder, mesh=(1, 1, 1), path="tiled", **settings):
    mesh = make_mesh(*mesh)
    arch, params = load(folder, mesh)
    attention = TiledAttention(160)
    layout = (replica_shape(mesh), heads_axis(arch, mesh), 160, PAGE, 16)
    if path in KERNELS:
        attention = PagedAttention(*layout, kernels=KERNELS[path])
    elif path == "portable":
        attention = PortableAttention(*layout)
    sizes = (1024, (8, 16), (64,), 4)
    small = SamplerSettings(
        arch, VOCAB, (END,), 160, jnp.float32, replica_shape(mesh), attention, *sizes
    )
    sampler = Sampler(replace(small, **{"runs_ahead": path != "tiled"} | settings), mesh)
    sampler.publish({"policy": params})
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
            tree_index=n % 3,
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


@pytest.mark.parametrize(
    ("family", "path"),
    [*((one, "tiled") for one in FAMILIES), *product(("smollm2", "gemma3"), ("paged", "portable"))],
)
@pytest.mark.long
def test_greedy_replies_match_transformers(family, path, tmp_path):
    write_checkpoint(tmp_path, family)
    prompt = tuple(range(40, 80))
    (done,) = complete(make_sampler(tmp_path, path=path), [Request(prompt, 24, temperature=0)])
    no_token = list(range(VOCAB, VOCAB + 4))
    assert done.ids == greedy_reference(tmp_path, prompt, 24, suppress_tokens=no_token)


@pytest.mark.long
def test_the_greedy_reply_of_smollm2_matches_transformers(smollm):
    chat = Chat(Vocabulary(smollm))
    prompt = chat.prompt([("user", ("Name three rivers of Europe.",))], 64, template={}).ids
    sampler = make_sampler(smollm, vocab=chat.vocabulary.size, stop_ids=chat.vocabulary.stop_ids)
    (done,) = complete(sampler, [Request(prompt, 20, temperature=0)])
    assert done.ids == greedy_reference(smollm, prompt, 20)


@on_every_path
@pytest.mark.parametrize("mesh", [(1, 1, 1), (2, 1, 2), (1, 1, 4)])
def test_log_probs_match_transformers_under_continuous_batching(checkpoint, mesh, path):
    requests = uneven_requests(40)
    completions = complete(make_sampler(checkpoint, mesh, path), requests)
    assert_scored_as_by_transformers(reference_model(checkpoint), requests, completions)


@pytest.mark.parametrize("path", ["paged", "pallas", "portable"])
def test_prompts_that_fork_at_three_depths_match_transformers(checkpoint, path):
    # The forks fall inside pages and between them, and one leaf has more rows than read together.
    stems = [()]
    for length in (2 * PAGE + 3, 2 * PAGE - 3, PAGE + 2):
        stems = [(*stem, *range(n, n + length)) for stem in stems for n in (10, 90)]
    prompts = [*stems, *stems[:3], *[stems[5]] * 9]
    requests = [Request(prompt, 10, seed=n) for n, prompt in enumerate(prompts)]
    completions = complete(make_sampler(checkpoint, path=path, decode_rows=(20,)), requests)
    assert_scored_as_by_transformers(reference_model(checkpoint), requests, completions)


@on_every_path
def test_long_replies_that_start_at_different_times_match_transformers(checkpoint, path):
    # Rows cross the chunks of their replies at different steps, and one prompt is a lone token.
    requests = [
        Request(tuple(range(1 + 4 * n)), 1 + (37 * n + 96) % 100, seed=n, ignore_eos=True)
        for n in range(14)
    ]
    completions = complete(make_sampler(checkpoint, path=path, decode_rows=(8,)), requests)
    assert max(len(done.ids) for done in completions) > 3 * REPLY_CHUNK
    assert_scored_as_by_transformers(reference_model(checkpoint), requests, completions)


@on_every_path
def test_more_calls_than_the_pool_holds_finish_with_the_same_replies(checkpoint, path):
    requests = uneven_requests(60, seed=1)
    cramped = complete(make_sampler(checkpoint, path=path, pool_tokens=160), requests)
    assert_scored_as_by_transformers(reference_model(checkpoint), requests, cramped)
    roomy = complete(make_sampler(checkpoint), requests)
    assert [done.ids for done in cramped] == [done.ids for done in roomy]


@pytest.mark.long
def test_portable_calls_that_grow_past_a_bucket_of_lengths_match_transformers(checkpoint):
    attention = PortableAttention(replica_shape(make_mesh(fsdp=1)), None, 1100)
    sizes = {"max_length": 1100, "pool_tokens": 4096, "decode_rows": (2,), "prefill_tokens": (256,)}
    requests = [Request((7, *range(n, n + 100)) * 5, 24, n, ignore_eos=True) for n in (0, 1)]
    requests.append(Request(tuple(range(210)) * 5, 24, ignore_eos=True))
    completions = complete(make_sampler(checkpoint, attention=attention, **sizes), requests)
    assert_scored_as_by_transformers(reference_model(checkpoint), requests, completions)


def test_portable_decoding_is_sized_by_the_mean_length_from_a_few_buckets():
    attention = PortableAttention(replica_shape(make_mesh(fsdp=1)), None, 4000)

    def pages(*lengths):
        cache = PrefixCache(1000, attention.page)
        requests = [Request((1,) * length, 4000 - length) for length in lengths]
        calls = [
            LiveCall(one, cache.acquire("", one.prompt[:-1], one.max_tokens)) for one in requests
        ]
        return len(attention.plan_decoding(calls, 4, 16).pages)

    assert {pages(*[length] * 4) for length in range(1, 3990, 97)} == {32, 64, 128, 252}
    assert (pages(3000, 9, 9, 9), pages()) == (64, 252)


def test_a_shared_prefix_is_prefilled_once(checkpoint):
    sampler, stem = make_sampler(checkpoint), tuple(range(100))
    complete(sampler, [Request((*stem, n, n), 4, seed=n) for n in range(24)])
    assert sampler.counts["prefilled"] == 100 + 24


def test_equal_prompts_share_their_pages_to_the_last_token(checkpoint):
    # Eight copies of the prompt would not fit this pool, so they would not decode together.
    sampler = make_sampler(checkpoint, path="paged", pool_tokens=(13 + 8) * PAGE)
    complete(sampler, [Request(tuple(range(100)), 4, n, ignore_eos=True) for n in range(8)])
    assert (sampler.counts["prefilled"], sampler.counts["decode_slots"]) == (99, 8 * 4)


def test_a_conversation_in_pages_computes_again_only_the_page_that_a_turn_left_open(checkpoint):
    sampler, context, model = (
        make_sampler(checkpoint, path="paged"),
        (),
        reference_model(checkpoint),
    )
    again = 0
    for turn in range(10):
        again += max(len(context) - 1, 0) % PAGE
        request = Request((*context, *range(turn, turn + 7)), 6, seed=turn, ignore_eos=True)
        (done,) = complete(sampler, [request])
        assert_scored_as_by_transformers(model, [request], [done])
        context = (*request.prompt, *done.ids)
    assert sampler.counts["prefilled"] + sampler.counts["decoded"] == len(context) - 1 + again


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
    sampler.publish({"frozen": params})
    (before,) = complete(sampler, [request])
    for one in (sampler, fresh):
        one.publish({"policy": changed})
    policy, frozen = complete(sampler, [request, replace(request, weights="frozen")])
    assert frozen == before
    assert policy == complete(fresh, [request])[0] != before


@pytest.mark.parametrize(
    ("draws", "limit", "length", "cut"),
    [([7, 106], 4, 2, False), ([7, 8, 9, 1], 4, 4, False), ([7, 8, 9, 10], 4, 4, True)],
)
def test_a_stop_in_the_last_slot_is_no_cut(draws, limit, length, cut):
    call = LiveCall(Request((5,), limit), None)
    call.extend(Completion(draws), (1, 106))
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


@pytest.fixture
def dispatches(monkeypatch):
    seen = Counter()

    def count(phase, program, *args):
        seen[phase] += 1
        return program(*args)

    monkeypatch.setattr(replica, "dispatch", count)
    return seen


def test_choices_and_free_replies_take_many_tokens_in_one_dispatch(checkpoint, dispatches):
    choices = Choices(((10,), (10, 11), (12, 13, 14), (12, 13, 15)), 3, separator=1, end=END)
    requests = [Request((4, 5), 12, n, temperature=3.0, choices=choices) for n in range(7)]
    requests.append(Request((4, 6), 12, ignore_eos=True))
    together = complete(make_sampler(checkpoint, steps_per_dispatch=12), requests)
    assert dispatches["decode"] == 1
    # With one token a dispatch, the host alone decides what is allowed.
    for steps in (1, 4):
        apart = complete(make_sampler(checkpoint, steps_per_dispatch=steps), requests)
        assert [done.ids for done in apart] == [done.ids for done in together]
    for done in together[:-1]:
        assert tuple(done.ids) == choices.spell(choices.picked(done.ids))
        forced = [len(allowed) == 1 for allowed in choices.along(done.ids)]
        assert [log_prob == 0 for log_prob in done.log_probs] == forced


@on_every_path
def test_adapters_and_their_base_decode_in_one_dispatch(checkpoint, dispatches, path):
    arch, base = load(checkpoint)

    def adapter(seed):
        start = init_adapter(arch, Lora(3), jax.random.key(seed))
        rng = np.random.default_rng(seed)
        return jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype(np.float32), start)

    adapters = {"one": adapter(1), "two": adapter(2)}
    sampler, alone = make_sampler(checkpoint, path=path), make_sampler(checkpoint, path=path)
    sampler.publish(adapters, "policy")
    requests = [Request(tuple(range(20)), 4, weights=name) for name in ("two", "policy", "one")]
    completions = complete(sampler, requests)
    assert dispatches["decode"] == 1
    alone.publish({name: merged(base, own, 1.0) for name, own in adapters.items()})
    for done, expected in zip(completions, complete(alone, requests), strict=True):
        assert done.ids == expected.ids
        np.testing.assert_allclose(done.log_probs, expected.log_probs, atol=1e-4)
    assert len({tuple(done.log_probs) for done in completions}) == 3


def test_a_greedy_row_takes_the_first_of_its_likeliest_tokens():
    logits = np.zeros((2, 103), np.float32)
    logits[:, [40, 77]] = 1e-3
    assert draw(logits, np.float32([0.9, 0.9]), np.array([True, False])).tolist() == [40, 92]


@pytest.mark.parametrize("platform", ["cpu", "default"])
def test_draws_invert_the_distribution_function(platform, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, **ways: ways[platform](x))
    logits = np.random.default_rng(0).normal(size=103).astype(np.float32)
    logits[[0, 50, 101, 102]] = -1e30
    uniforms = np.array([0, *(np.arange(4000) + 0.5) / 4000, 1 - 2**-24], np.float32)
    rows, greedy = np.tile(logits, (len(uniforms), 1)), np.zeros(len(uniforms), bool)
    drawn = np.asarray(jax.jit(partial(draw))(rows, uniforms, greedy))
    assert (drawn[0], drawn[-1]) == (1, 100)
    shares = np.bincount(drawn[1:-1], minlength=103) / 4000
    np.testing.assert_allclose(shares, np.exp(log_softmax(logits)), atol=3e-4)
    assert shares[50] == 0


def test_a_pool_smaller_than_one_call_is_refused(checkpoint):
    with pytest.raises(UserError, match="pool_tokens"):
        make_sampler(checkpoint, pool_tokens=100)
