import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxagents import UserError
from jaxagents.cli import main
from jaxagents.config.recipes import build_config
from jaxagents.credit.table import Target
from jaxagents.learning.learner import programs
from jaxagents.learning.optimizer import Optimizer
from jaxagents.learning.packing import build_tries, to_pack
from jaxagents.learning.passes import Fixed, PassSettings
from jaxagents.model.architecture import Architecture
from jaxagents.model.sharding import by_row, make_mesh
from jaxagents.run.memory import GB, estimate
from jaxagents.run.models import pack_sizes
from tests.paper_models import MODEL_OF
from tests.run.quick import train
from tests.scripted import call


@pytest.mark.parametrize(
    ("recipe", "shape"), [("mhgpo", (1, 8, 1)), ("agentflow", (1, 4, 2)), ("opd", (2, 4, 1))]
)
def test_a_paper_size_update_compiles_and_needs_what_was_planned(recipe, shape):
    """In float32, since the CPU's compiler widens bfloat16."""
    config, arch, mesh = (
        build_config(recipe),
        Architecture.from_config(MODEL_OF[recipe]),
        make_mesh(*shape),
    )
    settings = PassSettings(arch, arch.vocab, remat="full", attention_block=512, logit_rows=1024)
    update, tokens = programs(settings, Optimizer(), mesh), max(pack_sizes(config))
    pack = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_row(mesh)),
        to_pack(build_tries([Target(call())], tokens), shape[0] * shape[1], [tokens]),
    )
    params, fixed = update.state_layout.params, Fixed(None, pack.rows.advantage)
    used = update.accumulate.lower(False, params, params, pack, fixed).compile().memory_analysis()
    planned = estimate(config, arch, mesh, jnp.float32, set())
    weights = planned.always["trained_state"] / 3
    assert weights == pytest.approx(used.argument_size_in_bytes / 2, rel=0.01)
    compiled = used.argument_size_in_bytes + used.temp_size_in_bytes
    assert weights + sum(planned.update.values()) == pytest.approx(compiled, rel=0.25)


def test_a_plan_needs_no_weights_and_says_what_to_change(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(MODEL_OF["mhgpo"]))

    def plan(*words):
        assert main(["plan", "mhgpo", f"--config.model.name={tmp_path}", *words]) == 0
        return json.loads(capsys.readouterr().out)

    one, eight = plan("--devices", "1"), plan()
    assert (one["fits"], eight["fits"]) == (False, True)
    assert "lora.rank" in one["advice"]
    assert one["always"]["trained_state"] == pytest.approx(12 * 8.03e9 / GB, rel=1e-3)
    assert eight["always"]["trained_state"] == pytest.approx(
        one["always"]["trained_state"] / 8, rel=0.01
    )
    assert eight["rollout"] == {"sampler": 14.96, "kv_pool": 16}

    # JAX takes three quarters of a GPU unless it is told otherwise, and all of a TPU.
    gpu = plan("--config.sampler.pool_tokens=327680")
    tpu = plan("--config.sampler.pool_tokens=393216", "--device", "tpu-v5p")
    assert all(full["fits"] and full["peak_gb"] > 0.75 * full["device_gb"] for full in (gpu, tpu))
    assert "MEM_FRACTION" in gpu["advice"]
    assert eight["advice"] == tpu["advice"] == ""


def test_a_run_that_cannot_fit_is_refused_before_it_starts(tmp_path, monkeypatch):
    small = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 2**20})
    monkeypatch.setattr(jax, "local_devices", lambda: [small])
    with pytest.raises(UserError, match=r"activations takes .* lower learner\.pack_tokens"):
        train(tmp_path)
    assert not any(tmp_path.iterdir())
