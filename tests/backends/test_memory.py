import json

import pytest

from jaxagents import UserError
from jaxagents.backends.backend import Backend
from jaxagents.backends.cpu.backend import Cpu
from jaxagents.backends.memory import GB
from jaxagents.backends.placement import Placement
from jaxagents.cli import main
from jaxagents.config.recipes import build_config
from jaxagents.models.families import read_architecture
from jaxagents.models.sharding import make_mesh
from tests.paper_models import MODEL_OF, QWEN3_30B_A3B
from tests.quick import train


def placed(recipe, gigabytes, overrides=None, shape=None):
    arch = read_architecture(MODEL_OF[shape or recipe])
    backend = Backend("gpu", gigabytes * GB, present=False)
    return Placement(build_config(recipe, overrides), arch, make_mesh(), backend, {"start"})


@pytest.mark.parametrize("recipe", ["mhgpo", "agentflow", "opd"])
def test_automatic_sizes_fill_the_device_and_fit(recipe):
    small, large = placed(recipe, 59), placed(recipe, 130)
    assert 0.8 * 59 * GB < small.memory().peak < 59 * GB
    assert large.memory().peak < 130 * GB
    assert large.sampler_sizes.pool_tokens > 2 * small.sampler_sizes.pool_tokens
    assert max(large.sampler_sizes.decode_rows) == 512
    assert max(placed(recipe, 130, {"model.remat": "full"}).pack_tokens) == 32_768


def test_remat_keeps_the_activations_where_an_ample_pack_of_them_fits():
    small, large = placed("mhgpo", 59, shape="0.6b"), placed("mhgpo", 59, {"rollout.lag": 1})
    assert (small.remat, large.remat) == ("light", "full")
    assert max(small.pack_tokens) >= 8192
    assert small.memory().peak < 59 * GB
    assert small.pass_settings(1).remat == "light"
    assert placed("mhgpo", 130).remat == "light"
    assert placed("mhgpo", 130, {"learner.pack_tokens": [65_536]}).remat == "full"
    assert placed("mhgpo", 59, {"model.remat": "full"}, "0.6b").remat == "full"


def test_a_users_sizes_hold_and_the_others_follow():
    given = {"sampler.pool_tokens": 20_000, "learner.pack_tokens": [5000]}
    placement = placed("mhgpo", 59, given)
    assert (placement.sampler_sizes.pool_tokens, placement.pack_tokens) == (20_000, (5000,))
    assert max(placement.sampler_sizes.decode_rows) == 32
    assert placed("mhgpo", 59, {"sampler.decode_rows": [7]}).sampler_sizes.decode_rows == (7,)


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
    # Two bytes for each weight, and for each key and value of 32 layers of 8 heads of 128.
    assert eight["rollout"]["sampler"] == 14.96
    pool = eight["sizes"]["pool_tokens"] * 2 * 2 * 32 * 8 * 128
    assert eight["rollout"]["kv_pool"] == pytest.approx(pool / GB, abs=0.01)
    indexed = plan("--passages", "21015324")["always"]["index"]
    assert indexed == pytest.approx(21_015_324 * 768 * 4 / 8 / GB, rel=0.1)

    # JAX takes three quarters of a GPU unless it is told otherwise, and all of a TPU.
    gpu = plan("--config.sampler.pool_tokens=262144")
    tpu = plan("--config.sampler.pool_tokens=393216", "--device", "tpu-v5p")
    assert all(full["fits"] and full["peak_gb"] > 0.75 * full["device_gb"] for full in (gpu, tpu))
    assert "MEM_FRACTION" in gpu["advice"]
    assert eight["advice"] == tpu["advice"] == ""


def test_a_run_that_cannot_fit_is_refused_before_it_starts(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxagents.assembly.models.local_backend", lambda _: Cpu(memory=2**20))
    with pytest.raises(UserError, match=r"activations takes .* lower learner\.pack_tokens"):
        train(tmp_path, **{"learner.pack_tokens": [16_384]})
    assert not any(tmp_path.iterdir())


def test_a_plan_counts_each_version_in_flight_on_the_devices_that_hold_it(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(MODEL_OF["mhgpo"]))

    def plan(*settings):
        given = [f"model.name={tmp_path}", "sampler.pool_tokens=32768", *settings]
        assert main(["plan", "mhgpo", *(f"--config.{one}" for one in given)]) == 0
        return json.loads(capsys.readouterr().out)

    # One copy of the weights is 14.96 GB, and one pool 4.
    shared = plan("rollout.lag=2")
    assert (shared["rollout"]["sampler"], shared["rollout"]["kv_pool"]) == (44.87, 12)
    assert (shared["update"]["sampler"], shared["update"]["kv_pool"]) == (29.92, 8)
    assert shared["always"]["older_weights"] == pytest.approx(2 * 14.96 / 8, abs=0.01)
    assert main(["plan", "mhgpo", f"--config.model.name={tmp_path}", "--config.rollout.lag=1"]) == 0
    assert "room for only a few calls" in capsys.readouterr().out
    apart = plan("rollout.lag=2", "mesh.sampler_devices=4")
    assert apart["rollout"]["kv_pool"] == 12
    assert "kv_pool" not in apart["update"] | apart["always"]
    assert apart["update"]["trained_state"] == pytest.approx(12 * 8.03e9 / 4 / GB, rel=0.01)


def test_a_plan_proposes_a_mesh_that_fits_or_more_devices(tmp_path, capsys):
    def plan(shape, *words):
        (tmp_path / "config.json").write_text(json.dumps(shape))
        assert main(["plan", "search_r1", f"--config.model.name={tmp_path}", *words]) == 0
        return json.loads(capsys.readouterr().out)

    long_calls = ["--config.role.max_prompt_tokens=130000"]
    for shape, words, axis in [
        (MODEL_OF["mhgpo"], long_calls, "context"),
        (QWEN3_30B_A3B, ["--config.lora.rank=16", "--device=a100"], "expert"),
    ]:
        asked = plan(shape, *words)
        assert (asked["fits"], asked["proposal"]["devices"]) == (False, 8)
        followed = plan(shape, *words, *asked["proposal"]["flags"].split())
        assert followed["fits"]
        assert followed["peak_gb"] == asked["proposal"]["peak_gb"]
        assert followed["mesh"][axis] > 1

    # The optimizer's state alone is 90 GB, and the gradient and the sampler come on top.
    assert plan(MODEL_OF["mhgpo"], "--devices=1")["proposal"]["devices"] in (2, 4)
    too_large = MODEL_OF["mhgpo"] | {"num_hidden_layers": 400}
    assert plan(too_large, "--device=t4", "--devices=512")["proposal"]["devices"] is None
