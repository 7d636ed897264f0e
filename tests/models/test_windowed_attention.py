"""The accelerator's update, with only the kernel call replaced, against separate sequences."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents.credit.table import Target
from jaxagents.learning.learner import Learner
from jaxagents.learning.optimizer import Optimizer
from jaxagents.learning.packing import build_tries, to_pack
from jaxagents.learning.passes import PassSettings
from jaxagents.models.kernels import pallas
from jaxagents.models.kernels.plain import PLAIN
from jaxagents.models.kernels.undefined import STAND_INS
from jaxagents.models.sharding import heads_axis, make_mesh
from jaxagents.models.windowed_attention import WindowedAttention
from tests.checkpoints import VOCAB, load, write_checkpoint
from tests.learning.test_gradient import assert_matches_plain, random_targets
from tests.scripted import call

SPLASH = PLAIN._replace(masked=partial(pallas.masked, interpret=True))


def forked_at_three_depths(lengths):
    rng, prompts = np.random.default_rng(0), [(5,) * lengths[0]]
    for length in lengths[1:]:
        prompts = [(*p, n, *rng.integers(9, 200, length).tolist()) for p in prompts for n in (6, 7)]
    return [
        Target(call(prompt=prompt, ids=rng.integers(9, 200, 4).tolist()), rng.normal(), *[0.1] * 4)
        for prompt in prompts
    ]


def windowed(checkpoint, mesh, kernels=STAND_INS, **sizes):
    mesh = make_mesh(*mesh)
    return WindowedAttention(kernels, mesh, heads_axis(load(checkpoint)[0], mesh), **sizes)


@pytest.mark.parametrize(
    ("mesh", "remat", "bucket"), [((1, 1, 1), "none", 250), ((1, 2, 2), "light", 160)]
)
@pytest.mark.long
def test_windows_give_the_plain_gradient(checkpoint, tmp_path, mesh, remat, bucket):
    targets = [*forked_at_three_depths([21, 12, 9, 7]), *random_targets(0, 8)]
    sizes = {"depth": 56, "block": 16, "mask_size": 3000}
    attention = windowed(checkpoint, mesh, **sizes)
    assert attention.shape(bucket) == (2, 16, 80)  # So the blocks take several turns.
    assert_matches_plain(
        checkpoint, tmp_path, targets, mesh, [bucket], attention=attention, remat=remat
    )


@pytest.mark.parametrize("mesh", [(1, 1, 1), (1, 2, 2)])
@pytest.mark.long
def test_splash_in_interpret_mode_gives_the_plain_gradient(checkpoint, tmp_path, mesh):
    attention = windowed(checkpoint, mesh, SPLASH, depth=200, block=128)
    targets = forked_at_three_depths([110, 30, 20, 10])
    tries = assert_matches_plain(checkpoint, tmp_path, targets, mesh, [384], attention=attention)
    assert min(len(trie.tokens) for trie in tries) > 128


@pytest.mark.parametrize("family", ["mistral", "gemma3"])
@pytest.mark.parametrize("portable", [False, True], ids=["stand-in", "portable"])
@pytest.mark.long
def test_tries_that_are_deeper_than_a_sliding_window_give_the_plain_gradient(
    tmp_path, family, portable
):
    folder = write_checkpoint(tmp_path / "model", family)
    attention = windowed(folder, (1, 1, 1), depth=128, block=16)
    if portable:
        attention = WindowedAttention.portable(make_mesh(fsdp=1), None, 128, heads=4)
    targets = forked_at_three_depths([70, 20, 12, 9])
    (trie,) = assert_matches_plain(folder, tmp_path, targets, (1, 1, 1), [320], attention=attention)
    assert max(trie.positions) > 4 * max(kind.window for kind in load(folder)[0].kinds)


@pytest.mark.long
def test_portable_packs_take_their_depth_from_a_few_buckets(checkpoint, tmp_path):
    attention = WindowedAttention.portable(make_mesh(fsdp=1), None, 3000, heads=4)
    assert {attention.depth_bucket(n) for n in range(1, 3001)} == {512, 1024, 2048, 3000}
    arch, _ = load(checkpoint)
    learner = Learner(
        PassSettings(arch, VOCAB, attention=attention), Optimizer(), attention.mesh, [1024]
    )
    deep, shallow = forked_at_three_depths([500, 20, 10]), forked_at_three_depths([100, 200])
    assert [learner.prepare(some)[0].pack.depth for some in (deep, shallow)] == [1024, 512]
    assert_matches_plain(
        checkpoint, tmp_path, deep + shallow, (1, 1, 1), [1024], attention=attention
    )


def test_tries_on_one_device_do_not_see_each_other():
    tries = build_tries(forked_at_three_depths([21, 12, 9, 7]), [70])[:3]
    pack = to_pack(tries, 3, [70])
    attention = WindowedAttention(STAND_INS, make_mesh(fsdp=1), None, depth=56, block=16)
    q, k, v = np.random.default_rng(0).normal(size=(3, 3, 70, 2, 8)).astype(np.float32)
    flat = (x.reshape(-1, 2, 8) for x in (q, k, v))
    out = jax.jit(lambda *x: attention(pack.ends, pack.positions)(*x))(*flat)
    index = np.arange(70)
    mask = (index <= index[:, None]) & (index[:, None] < pack.ends[:, None])
    expected = jax.nn.dot_product_attention(*map(jnp.asarray, (q, k, v)), mask=mask[:, None])
    np.testing.assert_allclose(out.reshape(q.shape), expected, atol=1e-5)
