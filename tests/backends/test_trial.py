"""The trial of a fused kernel and its layout at start-up, and a fall back in a whole run."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.backends.backend import Backend, Workload, paged_fault
from jaxagents.models import windowed_attention
from jaxagents.models.families import read_architecture
from jaxagents.models.kernels import Kernels, pallas, plain, trial
from jaxagents.models.kernels.plain import PLAIN
from jaxagents.models.kernels.trial import Heads, update_fault
from jaxagents.models.kernels.undefined import STAND_INS, marking_ungrouped
from jaxagents.models.sharding import make_mesh, one_device_mesh, replica_shape
from jaxagents.sampling.paged_attention import PagedAttention
from tests.paper_models import MODEL_OF
from tests.quick import QUICK

HEADS = Heads(4, 2, 16)
UNDEFINED = "lets an undefined result through."
INTERPRETED = pallas.PALLAS._replace(
    masked=partial(pallas.masked, interpret=True), paged=partial(pallas.paged, interpret=True)
)


def sampler_fault(kernels, windows=(0,), layout=PagedAttention):
    attention = layout(replica_shape(one_device_mesh()), None, 160, 16, 32, kernels=kernels)
    return paged_fault(attention, HEADS, windows)


@pytest.mark.long
def test_the_tpus_kernels_pass_in_interpret_mode():
    assert update_fault(INTERPRETED, HEADS, 600, (0, 100)) == sampler_fault(INTERPRETED) == ""


def test_right_kernels_pass_on_calls_that_are_deeper_than_a_window():
    assert update_fault(STAND_INS, HEADS, 2048, (0, 512)) == sampler_fault(STAND_INS, (40,)) == ""


def test_a_kernel_that_ignores_its_mask_or_its_lengths_fails():
    def unmasked(q, k, v, mask, lengths):
        return jax.nn.dot_product_attention(q, k, v)

    def one_long(q, keys, values, table, lengths):
        return PLAIN.paged(q, keys, values, table, lengths + 1)

    assert "off by" in update_fault(PLAIN._replace(masked=unmasked), HEADS, 300)
    assert "off by" in sampler_fault(PLAIN._replace(paged=one_long))


def test_a_kernel_that_leaves_a_needed_row_undefined_fails():
    def one_short(q, k, v, mask, lengths):
        return STAND_INS.masked(q, k, v, mask, lengths - 1)

    def first_row_unwritten(q, k, v):
        out, log_total = PLAIN.causal(q, k, v)
        return out.at[-1, 0].set(jnp.nan), log_total  # It is padding's, which reaches the pool.

    assert update_fault(PLAIN._replace(masked=one_short), HEADS, 300) == UNDEFINED
    assert sampler_fault(PLAIN._replace(causal=first_row_unwritten)) == UNDEFINED


def test_a_layout_that_uses_undefined_rows_fails_even_if_the_kernel_leaves_zeros(monkeypatch):
    class KeepsEveryKey(windowed_attention.WindowedAttention):
        """It hands the kernel a shorter length, and still adds all rows' gradients to tokens."""

        def _attend(self, windows, q, k, v, sliding, sinks):
            def masked(q, k, v, mask, lengths):
                mask &= jnp.arange(k.shape[1]) < self.block
                return self.kernels.masked(q, k, v, mask, jnp.full_like(lengths, self.block))

            careless = replace(self, kernels=PLAIN._replace(masked=masked))
            attend = windowed_attention.WindowedAttention._attend
            return attend(careless, windows, q, k, v, None, sinks)

    class ReadsNothing(PagedAttention):
        """It gives the kernel padding's lengths of 0."""

        def _read(self, q, pool, tables):
            out, log_total = super()._read(q, pool, tables)
            empty = self.kernels.paged(q.swapaxes(1, 2)[:, :2], *pool, *tables)[0]
            return out + 0 * empty.sum().astype(out.dtype), log_total

    monkeypatch.setattr(trial, "WindowedAttention", KeepsEveryKey)
    assert update_fault(PLAIN, HEADS, 1100, (512,)) == UNDEFINED
    assert sampler_fault(PLAIN, layout=ReadsNothing) == UNDEFINED


SHAPES = {
    "attend_masked": [(2, 3, 4, 8), (2, 5, 2, 8), (2, 5, 2, 8), (2, 3, 5), (2,)],
    "attend_causal": [(2, 3, 4, 8), (2, 3, 2, 8), (2, 3, 2, 8)],
    "attend_paged": [(2, 2, 3, 8), (9, 2, 4, 8), (9, 2, 4, 8), (2, 6), (2,)],
}


@pytest.mark.parametrize("method", SHAPES)
def test_no_kernel_gets_an_array_of_the_wrong_shape(method):
    def accept(*arrays):
        return arrays[0]

    attend = getattr(Kernels("lenient", accept, accept, accept), method)
    arrays = [jnp.zeros(shape) for shape in SHAPES[method]]
    assert jax.make_jaxpr(attend)(*arrays).eqns == []  # The checks compile to nothing.
    for index, array in enumerate(arrays):
        with pytest.raises(AssertionError, match="assert_shape"):
            attend(*arrays[:index], array[:1], *arrays[index + 1 :])


def test_the_stand_ins_write_nan_where_a_kernel_is_undefined():
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 4, 1, 8)).astype(np.float32)
    mask = np.array([[[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 1]]], bool)
    out = STAND_INS.masked(q, k, v, mask, np.array([3]))
    assert np.isnan(out[0, :, 0, 0]).tolist() == [False, False, True, True]
    d_keys = jax.grad(lambda k: STAND_INS.masked(q[:, :2], k, v, mask[:, :2], np.array([3])).sum())
    assert np.isnan(d_keys(k)[0, :, 0, 0]).tolist() == [False, False, False, True]

    pool, table = jnp.ones((2, 1, 4, 8)), jnp.zeros((3, 1), int)
    out, _ = STAND_INS.paged(jnp.ones((3, 1, 1, 8)), pool, pool, table, jnp.array([0, 4, 5]))
    assert np.isnan(out[:, 0, 0, 0]).tolist() == [True, False, True]
    out = marking_ungrouped(plain.grouped)(jnp.ones((3, 2)), jnp.ones((2, 2, 2)), jnp.array([1, 1]))
    assert np.isnan(out[:, 0]).tolist() == [False, False, True]


def test_the_trial_takes_the_runs_own_heads_windows_and_lengths(monkeypatch):
    tried = []
    monkeypatch.setattr("jaxagents.backends.backend.update_fault", lambda *a: tried.append(a[1:]))
    monkeypatch.setattr(
        "jaxagents.backends.backend.sampler_fault",
        lambda attention, *case: tried.append((attention.max_length, *case)),
    )
    shape = MODEL_OF["0.6b"] | {"use_sliding_window": True, "sliding_window": 700}
    arch = read_architecture(shape | {"max_window_layers": 3})
    work = Workload(arch, jnp.bfloat16, make_mesh(fsdp=2, tensor=2), 3000)
    assert Backend("gpu", 1 << 30).fused_attention(work) == {"sampler": True, "update": True}
    heads = Heads(8, 4, 128)
    assert tried == [(heads, 3000, (0, 700), jnp.bfloat16), (3000, heads, (0, 700), jnp.bfloat16)]


@pytest.mark.long
@pytest.mark.parametrize("broken", ["masked", "paged"])
def test_a_fall_back_shows_in_the_metrics(monkeypatch, broken):
    def fail(*arguments):
        raise RuntimeError("no such engine")

    kernels = STAND_INS._replace(name="half broken", **{broken: fail})
    monkeypatch.setattr("jaxagents.models.kernels.cudnn.CUDNN", kernels)
    monkeypatch.setattr(
        "jaxagents.assembly.models.local_backend", lambda _: Backend("gpu", 1 << 30)
    )
    small = {"warm_start.steps": 0, "sampler.pool_tokens": 4096, "rollout.tasks": 2}
    with pytest.warns(UserWarning, match="half broken kernel failed: no such engine"):
        metrics = ja.Trainer.from_recipe("mhgpo:demo", QUICK | small).take_step().metrics
    fused = metrics["fused_attention/sampler"], metrics["fused_attention/update"]
    assert fused == (broken != "paged", broken != "masked")
    assert 0 < metrics["log_prob_gap/mean"] < 0.05  # In bfloat16.
