"""Steps in flight, and devices set apart for sampling."""

import threading
import time

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxagents as ja
from jaxagents.learning.learner import Learner
from jaxagents.sampling.replica import Replica
from tests.quick import lines, weights
from tests.training.test_training import doors_config


def config(lag, **overrides):
    own = {"rollout.lag": lag, "steps": 6, "data.eval": "", "optimizer.learning_rate": 3e-3}
    return doors_config(reward=lambda episode, task: int(episode.result) % 7, **own) | overrides


def log_probs(trainer, params, calls):
    learner = trainer.learners["policy"]
    return learner.score(learner.scorer(params), calls)


@pytest.mark.parametrize("lag", [1, 2])
def test_each_step_samples_from_the_weights_that_its_number_says(lag):
    trainer, versions = ja.Trainer.from_recipe(config(lag)), []
    for step in range(1, 6):
        versions.append(jax.tree.map(np.array, trainer.state.trained["policy"].params))
        result = trainer.take_step()
        calls, version = list(result.credits), max(step - 1 - lag, 0)
        assert {call.version for call in calls} == {version}
        assert result.metrics["lag"] == step - 1 - version
        then, now = (log_probs(trainer, versions[n], calls) for n in (version, -1))
        for call in calls:
            assert then[call][0] == pytest.approx(call.log_probs[0], abs=1e-4)
        ratios = np.exp([now[call][0] - call.log_probs[0] for call in calls])
        assert result.metrics["lag/ratio"] == pytest.approx(ratios.mean(), rel=1e-3)
        assert result.metrics["lag/clipped"] == pytest.approx((ratios > 2).mean())
    assert np.abs(np.log(ratios)).max() > 0.05


def test_the_loss_weighs_each_token_by_its_truncated_ratio():
    trainer = ja.Trainer.from_recipe(config(1, **{"loss.kl": 0, "optimizer.learning_rate": 0.03}))
    trainer.take_step()
    batch = trainer.annotate(trainer.roll_out())
    now = log_probs(trainer, trainer.state.trained["policy"].params, batch.calls)
    ratios = np.exp([now[call][0] - call.log_probs[0] for call in batch.calls])
    assert ratios.max() > 2
    loss = trainer.update(batch, dict.fromkeys(batch.calls, 1.0))["loss"]
    assert loss == pytest.approx(-np.minimum(ratios, 2).mean(), rel=1e-3)


@pytest.mark.parametrize("settings", [{}, {"lora.rank": 2, "roles.first.weights": "adapter"}])
@pytest.mark.long
def test_a_resume_and_an_evaluation_change_nothing(settings, tmp_path):
    ja.train(config(2, **settings), tmp_path / "unbroken")
    for steps in (1, 4, 6):
        evaluated = {
            "steps": steps,
            "data.eval": [ja.Task("what")],
            "eval": {"every": 1, "samples": 2},
        }
        ja.train(config(2, **settings) | evaluated, tmp_path / "broken")
    assert lines(tmp_path / "broken/metrics.jsonl") == lines(tmp_path / "unbroken/metrics.jsonl")
    jax.tree.map(
        np.testing.assert_array_equal, weights(tmp_path / "broken"), weights(tmp_path / "unbroken")
    )


@pytest.mark.long
def test_a_later_step_decodes_during_the_gradient_on_devices_of_its_own(monkeypatch):
    """The next step decodes only once the gradient has begun, and the gradient waits for it."""
    in_gradient, decoded, used = threading.Event(), threading.Event(), {}
    gradient, decode = Learner.gradient, Replica._decode

    async def team(team, task):
        if task.question == "what":
            assert await team.use(in_gradient.wait, 60)
        return "2" + (await team.ask("second", task.question, choices=["4", "5", "6"])).text

    def waiting_gradient(self, params, *rest):
        used["learner"] = params["embed"].devices()
        in_gradient.set()
        assert decoded.wait(60)
        return gradient(self, params, *rest)

    def noting_decode(self, calls):
        decode(self, calls)
        used.setdefault("sampler", set()).update(self.weights["policy"].params["embed"].devices())
        if in_gradient.is_set():
            decoded.set()

    monkeypatch.setattr(Learner, "gradient", waiting_gradient)
    monkeypatch.setattr(Replica, "_decode", noting_decode)
    mesh = {"fsdp": 4, "sampler_devices": 4}
    trainer = ja.Trainer.from_recipe(config(1, team=team), {"mesh": mesh})
    monkeypatch.setattr(
        trainer._setup,
        "tasks",
        lambda step: [ja.Task(("where", "what")[step > 1])] * trainer.config.rollout.tasks,
    )
    assert trainer.take_step().metrics["updates"] == 1
    assert (used["learner"], used["sampler"]) == (set(jax.devices()[:4]), set(jax.devices()[4:]))
    trainer.pipeline.cancel()


@pytest.mark.long
def test_devices_apart_train_the_weights_that_shared_ones_do(tmp_path, monkeypatch):
    ja.train(config(1, steps=3), tmp_path / "shared")
    trainer = ja.Trainer.from_recipe(
        config(1, steps=3), {"mesh": {"fsdp": 2, "tensor": 2, "sampler_devices": 4}}
    )
    for _ in range(3):
        batch = trainer.annotate(trainer.roll_out())
        trainer.update(batch, trainer.credit(batch))
        for job in trainer.pipeline._jobs.values():  # Decoding does bring its tokens to the host.
            job.result()
        with monkeypatch.context() as patch:  # Every way from an array to NumPy goes through this.
            patch.setattr(type(trainer.state.trained["policy"].params["embed"]), "_value", None)
            trainer.publish()
    start, shared = (ravel_pytree(weights(tmp_path / "shared", step))[0] for step in (0, 3))
    apart = ravel_pytree(jax.device_get(trainer.state.trained["policy"].params))[0]
    assert np.linalg.norm(apart - shared) < 0.02 * np.linalg.norm(shared - start)


def test_idle_time_is_put_down_to_its_cause():
    async def waiting(team, task):
        await team.use(time.sleep, 0.3)
        return "2" + (await team.ask("second", task.question, choices=["4", "5", "6"])).text

    metrics = ja.Trainer.from_recipe(config(0, team=waiting)).take_step().metrics
    assert 0.29 < metrics["time/sampler_idle/tools"] <= metrics["time/learner_idle/rollout"]
    assert metrics["time/sampler_idle/update"] >= metrics["time/update"]
    assert "lag" not in metrics


def test_a_step_logs_how_long_it_compiled_and_counts_nested_spans_once():
    def slow_to_trace(x):
        time.sleep(0.3)
        return x

    async def compiling_once(team, task):
        if fresh:
            fresh.pop()(1.0)
        return "2" + (await team.ask("second", task.question, choices=["4", "5", "6"])).text

    fresh = []
    trainer = ja.Trainer.from_recipe(config(0, team=compiling_once))
    for _ in range(2):  # These compile the sampler and the update.
        trainer.take_step()
    fresh.append(jax.jit(lambda x: jax.jit(lambda y: jax.jit(slow_to_trace)(y))(x)))
    nested = trainer.take_step().metrics
    assert 0.3 <= nested["time/compile"] <= nested["time/rollout"]
    assert trainer.take_step().metrics["time/compile"] == 0


@pytest.mark.parametrize(
    ("mesh", "cause"),
    [
        ({"sampler_devices": 8}, "must leave some"),
        ({"fsdp": 1, "tensor": 2, "sampler_devices": 3}, "must divide mesh.sampler_devices"),
        ({"tensor": 2}, "set mesh.sampler_devices"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(mesh, cause):
    with pytest.raises(ja.UserError, match=cause):
        ja.Trainer.from_recipe(config(1), {"mesh": mesh})
