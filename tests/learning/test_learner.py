from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxagents.credit.table import Target, imitation_table
from jaxagents.learning.learner import Learner
from jaxagents.learning.losses import StopGradient
from jaxagents.learning.optimizer import Optimizer, TrainState, rate_schedule
from jaxagents.learning.packing import build_tries, to_pack
from jaxagents.learning.passes import PassSettings
from jaxagents.models.sharding import make_mesh
from jaxagents.models.tree_attention import BlockwiseAttention
from tests.checkpoints import VOCAB, load
from tests.scripted import call


def make_learner(checkpoint, buckets=(16, 32), **settings):
    arch, params = load(checkpoint)
    learner = Learner(
        PassSettings(arch, VOCAB, **settings), Optimizer(), make_mesh(fsdp=1), buckets
    )
    return learner, learner.init(params)


def update(learner, state, targets, rate, **passes):
    return learner.update(state, learner.minibatches(targets, state.params, **passes), rate)


def rewarded(length=4, advantage=1.0, tree_index=0):
    return Target(
        call(prompt=[tree_index] * length, ids=[9]), advantage, 1.0, tree_index=tree_index
    )


def test_small_steps_add_up_because_weights_are_float32(checkpoint):
    learner, state = make_learner(checkpoint, dtype=jnp.bfloat16)
    state = TrainState(jax.tree.map(jnp.ones_like, state.params), state.optimizer)
    grads = jax.tree.map(jnp.ones_like, state.params)
    for _ in range(1000):
        state, _ = learner.programs.apply(state, grads, np.float32(1e-6))
    assert float(state.params["norm"][0]) == pytest.approx(0.999, abs=2e-5)


def test_the_optimizer_is_clipped_adamw():
    ours = Optimizer(options={"weight_decay": 0.1})
    theirs = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01, weight_decay=0.1))
    params = {"w": jnp.arange(4.0)}
    state, moments = TrainState(params, ours.init(params)), theirs.init(params)
    for scale in (0.1, 30.0, -2.0):
        grads = {"w": scale * jnp.array([1.0, -2.0, 0.5, 0.0])}
        state, _ = ours.apply(state, grads, 0.01)
        steps, moments = theirs.update(grads, moments, params)
        params = optax.apply_updates(params, steps)
    np.testing.assert_allclose(state.params["w"], params["w"], rtol=1e-6)


@pytest.mark.parametrize(("targets", "non_finite"), [([], 0), ([rewarded(advantage=np.nan)], 1)])
def test_an_empty_batch_or_a_bad_gradient_changes_nothing(checkpoint, targets, non_finite):
    learner, state = make_learner(checkpoint)
    state, _ = update(learner, state, [rewarded()], 1e-3)  # Momentum alone would now move it.
    before = jax.tree.map(np.array, state)
    state, stats = update(learner, state, targets, 1e-3)
    jax.tree.map(np.testing.assert_array_equal, state, before)
    assert (stats.updates, stats.non_finite) == (0, non_finite)


def test_a_gradient_holds_nothing_of_those_before_it(checkpoint):
    learner, state = make_learner(checkpoint)

    def gradient(learner, packs, advantage=1.0):
        batch = learner.prepare([rewarded(20, advantage, family) for family in range(packs)])
        assert len(batch) == packs
        return learner.gradient(state.params, batch)[0]

    gradient(learner, 2, np.nan)
    for packs in (1, 3, 2):
        fresh = gradient(make_learner(checkpoint)[0], packs)
        jax.tree.map(np.testing.assert_array_equal, gradient(learner, packs), fresh)


@pytest.mark.long
def test_lengths_share_the_programs_of_their_buckets(checkpoint):
    learner, state = make_learner(checkpoint, attention=BlockwiseAttention(8))  # New programs.
    for length in (5, 9, 16, 17, 31):
        state, _ = update(learner, state, [rewarded(length)], 1e-3)
    assert learner.programs.accumulate._cache_size() == 2


def test_later_updates_of_a_batch_are_clipped_against_the_weights_that_sampled(checkpoint):
    learner, state = make_learner(checkpoint)
    targets = [rewarded(tree_index=0), rewarded(tree_index=1)]
    state, stats = update(learner, state, targets, 0.02, count=2, epochs=4)
    assert stats.updates == int(optax.tree.get(state.optimizer, "count")) == 8
    # Each minibatch weighs 2. Unclipped, the ratio would grow many times over at this rate.
    assert -2 * 1.2 <= stats.loss < -2


def test_imitation_lowers_the_cross_entropy(checkpoint):
    learner, state = make_learner(checkpoint)
    targets, losses = imitation_table([call(prompt=[1, 2], ids=[3, 4, 5])], "token"), []
    for _ in range(30):
        state, stats = update(learner, state, targets, 1e-2)
        losses.append(stats.loss)
    assert losses[0] > 3
    assert losses[-1] < 0.1


@pytest.mark.long
def test_bfloat16_stays_near_float32(checkpoint):
    targets, grads = [rewarded(20), rewarded(9, -0.5, tree_index=3)], []
    for dtype in (jnp.float32, jnp.bfloat16):
        learner, state = make_learner(checkpoint, dtype=dtype)
        grads.append(learner.gradient(state.params, learner.prepare(targets))[0])
    assert {leaf.dtype for leaf in jax.tree.leaves(grads[1])} == {jnp.dtype("float32")}
    assert 0 < optax.tree.norm(optax.tree.sub(*grads)) < 0.1 * optax.tree.norm(grads[0])


@pytest.mark.parametrize(
    ("tokens", "vocab", "forbidden"), [(2048, 32_768, 2048 * 32_768), (8192, VOCAB, 8192 * 8192)]
)
@pytest.mark.long
def test_no_array_of_tokens_by_vocabulary_or_by_tokens_exists(checkpoint, tokens, vocab, forbidden):
    arch = replace(load(checkpoint)[0], vocab=vocab)
    settings = PassSettings(arch, vocab, logit_rows=64)
    programs = Learner(settings, Optimizer(), make_mesh(fsdp=1), [tokens]).programs
    pack = to_pack(build_tries([rewarded()], [tokens]), 1, [tokens])
    params, fixed = programs.state_layout.params, StopGradient(None, pack.rows.advantage)
    for lowered in (
        programs.score.lower(params, pack),
        programs.accumulate.lower(True, params, params, pack, fixed),
    ):
        # Even a mask, at one byte an element, would not fit.
        assert lowered.compile().memory_analysis().temp_size_in_bytes < forbidden


def test_a_tree_of_8192_tokens_trains(checkpoint):
    learner, state = make_learner(checkpoint, buckets=[8192])
    targets = [Target(call(prompt=[1] * 1024, ids=[n] * 113), 1.0, 1e-3) for n in range(2, 66)]
    _, stats = update(learner, state, targets, 1e-3)
    assert (stats.tokens, stats.padded_tokens, stats.updates) == (8192, 8192, 1)


def test_the_schedule_has_its_own_horizon():
    rates = [rate_schedule(4, 10)(step) for step in (1, 4, 9, 14, 1000)]
    assert rates == pytest.approx([0.25, 1.0, 0.55, 0.1, 0.1])
