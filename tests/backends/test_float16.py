"""Computing in float16, as on a GPU that has no bfloat16."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxagents as ja
from jaxagents.backends.backend import Backend
from jaxagents.backends.cpu.backend import Cpu
from jaxagents.backends.placement import Placement
from jaxagents.config.recipes import build_config
from jaxagents.credit.table import Target
from jaxagents.learning import loss_scaling
from jaxagents.learning.learner import Learner
from jaxagents.learning.optimizer import Optimizer
from jaxagents.learning.passes import PassSettings
from jaxagents.models.families import read_architecture
from jaxagents.models.sharding import make_mesh
from jaxagents.types.engine import Request
from tests.checkpoints import VOCAB, load
from tests.paper_models import MODEL_OF, QWEN3_5_9B, QWEN3_30B_A3B
from tests.quick import lines
from tests.sampling.test_sampler import complete, make_sampler
from tests.scripted import call
from tests.training.test_training import doors_config

T4 = Backend("gpu", 11 << 30, has_bfloat16=False, present=False)
UNSAFE = [{"model_type": "gemma3_text"}, QWEN3_5_9B, QWEN3_30B_A3B]


def dtype_of(shape, backend, given="auto"):
    config = build_config({"model.dtype": given})
    return str(Placement(config, read_architecture(shape), make_mesh(), backend).dtype)


def test_auto_is_float16_only_on_an_older_gpu_and_for_a_family_that_fits_it():
    assert [dtype_of(shape, T4) for shape in MODEL_OF.values()] == ["float16"] * 4
    assert [dtype_of(shape, T4) for shape in UNSAFE] == ["float32"] * 3
    others = Cpu(), Backend("gpu", 0), Backend("tpu", 0)
    assert [dtype_of(MODEL_OF["opd"], one) for one in others] == ["float32", *["bfloat16"] * 2]
    with pytest.raises(ja.UserError, match="overflows in float16"):
        dtype_of(UNSAFE[0], T4, "float16")


def gradient(checkpoint, dtype, weight):
    arch, params = load(checkpoint)
    learner = Learner(PassSettings(arch, VOCAB, dtype), Optimizer(), make_mesh(fsdp=1), [64])
    targets = [Target(call(prompt=[5, 6, 7], ids=[n, 9, 8]), n - 11.5, weight) for n in (10, 12)]
    (prepared,) = batch = learner.prepare(targets)
    grads, losses = learner.gradient(params, batch)
    assert len(prepared.log_probs) == len(prepared.clipped) == 1
    return jax.tree.map(lambda x: x / weight, grads), float(sum(losses)) / weight


def error_of(checkpoint, weight):
    (ours, loss), (exact, exact_loss) = (
        gradient(checkpoint, dtype, weight) for dtype in (jnp.float16, jnp.float32)
    )
    assert loss == pytest.approx(exact_loss, rel=1e-3)
    return float(optax.tree.norm(optax.tree.sub(ours, exact)) / optax.tree.norm(exact))


@pytest.mark.parametrize("weight", [1e-9, 1.0, 1e6])
def test_the_gradient_is_float32s_at_any_size_of_the_loss(checkpoint, weight):
    assert error_of(checkpoint, weight) < 0.01


def test_an_unscaled_gradient_would_vanish(checkpoint, monkeypatch):
    monkeypatch.setattr("jaxagents.learning.learner.loss_scales", lambda _: [np.float32(1)])
    assert error_of(checkpoint, 1e-9) > 0.5


def test_a_gradient_that_overflows_is_taken_again_at_a_smaller_scale(checkpoint, monkeypatch):
    monkeypatch.setattr(loss_scaling, "_LARGEST_SCALED_WEIGHTS", (2**30,))
    assert not np.isfinite(error_of(checkpoint, 1e-3))
    monkeypatch.setattr(loss_scaling, "_LARGEST_SCALED_WEIGHTS", (2**30, 2**4))
    assert error_of(checkpoint, 1e-3) < 0.01


def test_a_model_that_overflows_stops_the_sampler(checkpoint):
    sampler, (_, params) = make_sampler(checkpoint, dtype=jnp.float16), load(checkpoint)
    assert complete(sampler, [Request((5, 6), 3, ignore_eos=True)])[0].log_probs[-1] < 0
    sampler.publish({"policy": jax.tree.map(lambda x: x * 1e4, params)})
    with pytest.raises(ja.UserError, match=r"overflow float16. Set model\.dtype=float32"):
        complete(sampler, [Request((5, 6), 3)])


@dataclass(frozen=True)
class CpuInFloat16(Cpu):
    def usual_dtype(self, arch):
        return "float16"


@pytest.mark.long
def test_a_run_that_auto_began_in_float32_resumes_and_learns_in_float16(tmp_path, monkeypatch):
    config = doors_config(seed=2, **{"lora.rank": 4, "optimizer.learning_rate": 0.01})
    ja.train(config, tmp_path, {"steps": 1})
    monkeypatch.setattr("jaxagents.assembly.models.local_backend", lambda _: CpuInFloat16())
    ja.train(config, tmp_path, {"steps": 12})
    first, *_, last = steps = lines(tmp_path / "metrics.jsonl")
    assert first["reward"] < 0.3 < 0.8 < last["reward"]
    assert not any(step["non_finite_updates"] for step in steps)
