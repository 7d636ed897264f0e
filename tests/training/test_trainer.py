"""The public seams: a trainer's stages, an engine of one's own, and what a credit rule needs."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxagents as ja
from tests.quick import QUICK, lines, weights
from tests.scripted import Scripted


async def pair(team, task):
    return await team.ask("editor", await team.ask("writer", task.question))


def own_config(checkpoint):
    return {
        "model.name": checkpoint,
        "team": pair,
        "reward": lambda episode, task: sum(episode.result.ids) % 7 / 7,
        "data.train": [ja.Task("a"), ja.Task("b")],
        "role": {"max_prompt_tokens": 48, "max_tokens": 12},
        "rollout.tasks": 2,
        "sampler": {"decode_rows": [8], "prefill_tokens": [128]},
        "learner.pack_tokens": [256],
        "optimizer.learning_rate": 1e-3,
        "mesh.fsdp": 1,
    }


def test_the_stages_by_hand_are_the_runs_steps(finished_run, tmp_path):
    trainer = ja.Trainer.from_recipe("mhgpo:demo", QUICK)
    for logged in lines(finished_run / "metrics.jsonl"):
        batch = trainer.annotate(trainer.roll_out())
        assert trainer.credit(batch) == trainer.credit(batch)
        metrics = trainer.update(batch, trainer.credit(batch))
        trainer.publish()
        assert metrics.items() <= logged.items()
    jax.tree.map(
        np.testing.assert_array_equal, trainer.state.trained["policy"].params, weights(finished_run)
    )
    assert trainer.evaluate()[0].items() <= lines(finished_run / "evals.jsonl")[-1].items()
    trainer.export(tmp_path / "by_hand")
    ja.load(finished_run, {"mesh.fsdp": 1}).export(tmp_path / "by_run")
    assert len({file.read_bytes() for file in tmp_path.glob("*/model.safetensors")}) == 1


@pytest.mark.parametrize("sign", [1, -1])
def test_an_advantage_set_by_hand_moves_its_reply(checkpoint, sign):
    trainer = ja.Trainer.from_recipe(own_config(checkpoint))
    batch = trainer.annotate(trainer.roll_out())
    chosen = batch.calls[0]
    with pytest.raises(ja.UserError, match="not among"):
        trainer.update(batch, {replace(chosen): 1.0})
    trainer.update(batch, {chosen: sign})
    learner = trainer.learners["policy"]
    after = learner.score(learner.scorer(trainer.state.trained["policy"].params), [chosen])[chosen]
    assert sign * (after.sum() - sum(chosen.log_probs)) > 0.01
    assert trainer.roll_out()  # It publishes first.


def test_a_run_trains_on_what_its_engine_sampled(checkpoint, chat, tmp_path):
    engine = Scripted(chat.vocabulary, lambda prompt, rng: str(rng.randrange(100)))
    ja.train(own_config(checkpoint), tmp_path, {"steps": 2}, engine=engine)
    metrics = lines(tmp_path / "metrics.jsonl")
    assert [(line["calls"], line["updates"]) for line in metrics] == [(16, 1)] * 2
    assert (engine.sampled, engine.published) == (32, [["policy"]] * 3)
    assert metrics[1]["tokens"] == engine.counts.total()


def test_an_engine_that_works_in_text_serves_roles_that_do_not_train(checkpoint):
    class InText(Scripted):
        def complete(self, request):
            return ja.Completion(reply=ja.Reply("served"))

    engine = InText(None)
    config = own_config(checkpoint) | {"role.weights": "frozen", "steps": 0}
    trees = ja.Trainer.from_recipe(config, engine=engine).roll_out([ja.Task("q")])
    assert [str(episode.result) for episode in trees[0].episodes] == ["served"] * 4
    assert engine.batches[-1][-1].messages() == [{"role": "user", "content": "served"}]
    with pytest.raises(ja.UserError, match="must give ids"):
        ja.Trainer.from_recipe(own_config(checkpoint), engine=engine).roll_out()
    with pytest.raises(ja.UserError, match="An engine needs"):
        ja.Trainer.from_recipe(config, engine=object())


def test_a_users_rule_gets_every_annotation_that_it_declares(checkpoint):
    @ja.needs("teacher", "critic", "judge", "counterfactual")
    def mixed(batch, *, rubric="{given}?{reply}!", replace="noop"):
        return {
            call: batch.teacher[call]
            - batch.values[call]
            + e.grades[call]
            - e.counterfactuals[call]
            for tree in batch.trees
            for e in tree.scored
            for call in e.calls
        }

    config = own_config(checkpoint) | {"teacher.source": "start", "roles.judge.weights": "frozen"}
    trainer = ja.Trainer.from_recipe(config, {"credit.rule": mixed})
    batch = trainer.annotate(trainer.roll_out())
    episodes = [episode for tree in batch.trees for episode in tree.episodes]
    for episode in episodes:
        writer, editor = episode.calls
        assert batch.teacher[writer] == pytest.approx(writer.log_probs, abs=1e-4)
        assert episode.counterfactuals[editor] == 0  # Silent, it has no ids to sum.
    assert len({grade for episode in episodes for grade in episode.grades.values()}) > 1

    metrics = trainer.update(batch, trainer.credit(batch))
    returns, tokens = np.array(
        [(e.reward.outcome, len(call.reply.ids)) for e in episodes for call in e.calls]
    ).T
    errors = (returns - np.average(returns, weights=tokens)) ** 2  # It starts at the mean.
    assert metrics["critic/loss"] == pytest.approx(np.mean(errors) / 2, rel=1e-3)


def test_an_annotation_that_was_not_declared_is_named(checkpoint):
    config = own_config(checkpoint) | {"credit.rule": lambda batch: batch.teacher[batch.calls[0]]}
    with pytest.raises(ja.UserError, match=r'needs\("teacher"\)'):
        ja.Trainer.from_recipe(config).take_step()
    with pytest.raises(ja.UserError, match="Did you mean 'judge'"):
        ja.needs("judges")


@pytest.mark.parametrize(("late", "calls"), [(0, 28), (1, 22)])
def test_the_debate_example_trains(checkpoint, tmp_path, late, calls):
    recipe = Path(__file__).parents[2] / "examples/debate.py"
    small = {k: v for k, v in own_config(checkpoint).items() if k.startswith(("m", "s", "l"))}
    small |= {"role.max_prompt_tokens": 240, "steps": 1, "branching.options.late": late}
    small["roles.judge.temperature"] = 1.0  # Greedy, a random model gives all one grade.
    ja.train(recipe, tmp_path, small)
    (metrics,) = lines(tmp_path / "metrics.jsonl")
    assert (metrics["calls"], metrics["failed"]) == (calls, 0)
    assert metrics["grad_norm"] > 0
    with pytest.raises(ja.UserError, match=r"branching\.options\.late"):
        ja.train(recipe, tmp_path, small | {"branching.options.lat": 0})
