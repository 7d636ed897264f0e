"""What can be checked of the GPU and TPU paths without the hardware."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jaxagents.model.fused_attention import choose_kernel, cudnn, disagreement, splash

from jaxagents.generation import Request
from jaxagents.learning.learner import Learner
from jaxagents.learning.optimizer import Optimizer
from jaxagents.learning.packing import build_tries, to_pack
from jaxagents.learning.passes import Fixed, PassSettings
from jaxagents.model import fused_attention
from jaxagents.model.sharding import make_mesh
from jaxagents.sampling import replica
from tests.checkpoints import VOCAB, load
from tests.learning.test_gradient import assert_matches_plain, random_targets
from tests.sampling.test_sampler import complete, make_sampler

INTERPRETED = partial(splash, interpret=True)


def lower_for(platform, program, *args):
    return program.trace(*args).lower(lowering_platforms=(platform,)).as_text()


@pytest.fixture
def sampler_programs(checkpoint, monkeypatch):
    """Hands each program that the sampler dispatches, with its real arguments, to a function."""

    def run(inspect, **settings):
        seen = {}

        def spy(phase, program, *args):
            seen.setdefault(phase, inspect(program, *args))
            return program(*args)

        monkeypatch.setattr(replica, "dispatch", spy)
        complete(make_sampler(checkpoint, **settings), [Request(tuple(range(40)), 2)])
        assert seen.keys() == {"prefill", "decode"}
        return seen

    return run


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_prefill_and_decode_lower_with_the_pool_donated(sampler_programs, platform):
    for text in sampler_programs(partial(lower_for, platform), dtype=jnp.bfloat16).values():
        assert "xbf16>" in text
        assert text.count("tf.aliasing_output") + text.count("jax.buffer_donor") == 2 * 2


def test_decoding_on_a_mesh_copies_no_pool_and_gathers_no_weights(sampler_programs):
    def compiled(program, *args):
        return program.lower(*args).compile().as_text()

    text = sampler_programs(compiled, mesh=(1, 2, 2))["decode"]
    gathered = [line.split()[2] for line in text.splitlines() if " all-gather(" in line]
    assert "all-reduce" in text
    assert all(shape.startswith(("f32[8,", "s32[", "pred[")) for shape in gathered), gathered
    assert "f32[1025," in text
    assert not [line for line in text.splitlines() if " copy(" in line and "= f32[1025," in line]


@pytest.mark.parametrize(
    ("platform", "kernel", "call"),
    [
        ("cuda", cudnn, "__cudnn$fmhaScaleBiasSoftmaxBackward"),
        ("tpu", splash, "tpu_custom_call"),
        ("cuda", None, "stablehlo.while"),
        ("tpu", None, "stablehlo.while"),
    ],
)
def test_the_update_lowers(checkpoint, monkeypatch, platform, kernel, call):
    # JAX asks the installed cuDNN for its version, and here there is none.
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91_000
    )
    mesh, arch = make_mesh(1, 2, 2), replace(load(checkpoint)[0], head_size=128)
    arch = replace(arch, rope_frequencies=(0.5,) * 64)
    settings = PassSettings(arch, VOCAB, jnp.bfloat16, fused_attention=kernel and (kernel, mesh))
    programs = Learner(settings, Optimizer(), mesh, [256]).programs
    pack = to_pack(build_tries(random_targets(0, 4), 256), 2, [256])
    state, fixed = programs.state_layout, Fixed(None, pack.rows.advantage)
    assert "xbf16>" in lower_for(platform, programs.score, state.params, pack)
    assert "xbf16>" not in lower_for(platform, programs.apply, state, state.params, 1e-6)
    assert call in lower_for(
        platform, programs.accumulate, True, state.params, state.params, pack, fixed
    )


@pytest.mark.parametrize("mesh", [(1, 1, 1), (1, 2, 2)])
def test_splash_in_interpret_mode_gives_the_plain_gradient(checkpoint, tmp_path, mesh):
    fused = (INTERPRETED, make_mesh(*mesh))
    assert_matches_plain(
        checkpoint, tmp_path, random_targets(0), mesh, [384], fused_attention=fused
    )


def test_a_kernel_is_used_only_if_it_runs_and_agrees(checkpoint, monkeypatch):
    def causal_only(q, k, v, mask):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    arch, mesh = load(checkpoint)[0], make_mesh(fsdp=1)
    assert disagreement(INTERPRETED, arch, mesh) == ""
    assert "off by" in disagreement(causal_only, arch, mesh)
    monkeypatch.setattr(fused_attention.jax, "default_backend", lambda: "gpu")
    assert choose_kernel.__wrapped__(arch, jnp.float32, mesh) is None
    with pytest.warns(UserWarning, match="Using blockwise attention.*failed"):
        assert choose_kernel.__wrapped__(arch, jnp.bfloat16, mesh) is None


def test_the_accelerator_script_runs_at_a_tiny_size():
    script = Path(__file__).parents[1] / "benchmarks/accelerator.py"
    done = subprocess.run([sys.executable, script, "tiny"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ours, theirs = map(json.loads, done.stdout.splitlines())
    assert 0 < ours["bfloat16"]["log_prob_gap"] < 0.1
    assert (ours["system"], theirs["system"]) == ("jaxagents", "transformers")
    assert {"prefill_s", "decode_s", "update_s"} <= ours.keys() & theirs.keys()
