"""`jaxagents signal` on a team of two choices, whose gradients are enumerated with transformers."""

import itertools
import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import jaxagents as ja
from jaxagents.cli import main
from tests.checkpoints import write_checkpoint

CHOICES = ["a", "b"]
PAYOFF = {("a", "a"): 1.0, ("a", "b"): 0.6, ("b", "a"): 0.3, ("b", "b"): 0.0}
TASKS, GROUP = 8, 2


async def pair(team, task):
    first = await team.ask("first", "1", choices=CHOICES)
    return first.text, (await team.ask("second", f"2{first.text}+", choices=CHOICES)).text


def payoff(episode, task):
    return PAYOFF[episode.result]


def prefers_b_second(batch):
    """This is biased on purpose: it pays for the second role's worse choice."""
    return {call: (call.role == "second") * (call.reply.text == "b") - 0.5 for call in batch.calls}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signal")
    write_checkpoint(folder / "model", "llama")
    (folder / "recipe.py").write_text(f"""
import jaxagents
from tests.gradients.test_signal import pair, payoff

def get_config():
    return {{
        "model.name": {str(folder / "model")!r},
        "team": pair,
        "reward": payoff,
        "data.train": [jaxagents.Task("q")],
        "role": {{"chat": False, "max_prompt_tokens": 14, "max_tokens": 2, "temperature": 4.0}},
        "rollout.tasks": {TASKS},
        "branching.group": {GROUP},
        "loss": {{"kl": 0.0, "average": "call"}},
        "sampler": {{"decode_rows": [32], "prefill_tokens": [64]}},
        "learner.pack_tokens": [64],
        "mesh.fsdp": 1,
    }}
""")
    return folder / "recipe.py"


def signal(capsys, *words):
    capsys.readouterr()
    assert main(["signal", *map(str, words)]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def enumerated(recipe):
    """Returns each episode's probability and the gradients of its two calls' log-probs."""
    model = AutoModelForCausalLM.from_pretrained(recipe.parent / "model")
    calls = {}
    for tree in ja.Trainer.from_recipe(recipe, {"branching.group": 16}).roll_out():
        calls |= {episode.result: episode.calls for episode in tree.episodes}
    assert calls.keys() == PAYOFF.keys()

    def log_prob_and_gradient(call):
        allowed = list(call.allowed[0])
        logits = model(torch.tensor([call.prompt])).logits[0, -1, allowed] / call.temperature
        log_prob = logits.log_softmax(0)[allowed.index(call.reply.ids[0])]
        gradient = torch.autograd.grad(log_prob, list(model.parameters()))
        return log_prob.item(), torch.cat([part.ravel() for part in gradient]).double().numpy()

    episodes = {}
    for result, two_calls in calls.items():
        log_probs, gradients = zip(*map(log_prob_and_gradient, two_calls), strict=True)
        episodes[result] = np.exp(sum(log_probs)), np.array(gradients)
    return episodes


def exact(episodes, advantages_of, tokens):
    """Returns the signal and the alignment of a rule, from all the groups that there can be."""
    reference = sum(p * PAYOFF[result] * g.sum(0) for result, (p, g) in episodes.items())
    mean, squared_norm = 0, 0
    for group in itertools.product(episodes, repeat=GROUP):
        chance = np.prod([episodes[result][0] for result in group])
        pairs = zip(advantages_of(group), group, strict=True)
        gradient = sum(np.array(advantages) @ episodes[result][1] for advantages, result in pairs)
        mean, squared_norm = mean + chance * gradient, squared_norm + chance * gradient @ gradient
    of_a_batch = mean @ mean + (squared_norm - mean @ mean) / TASKS
    projection = mean @ reference / np.linalg.norm(reference)
    return {
        "signal": projection * abs(projection) / of_a_batch * 1000 / tokens,
        "alignment": projection / np.linalg.norm(mean),
    }


def z_scores(group):
    rewards = np.array([PAYOFF[result] for result in group])
    return [[z, z] for z in (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)]


def biased(group):
    return [[-0.5, (second == "b") - 0.5] for _, second in group]


@pytest.mark.long
def test_estimates_are_within_their_errors_of_the_exact_values(recipe, capsys):
    rules = ("outcome", "tests.gradients.test_signal:prefers_b_second")
    varied = ("--vary", "credit.shuffle", "false", "true", "--vary", "credit.rule", *rules)
    right, wrong, control, _ = signal(capsys, recipe, *varied, "--batches", 48)
    assert right["arm"] == "credit.shuffle=false credit.rule=outcome"
    episodes = enumerated(recipe)
    for row, advantages_of in ((right, z_scores), (wrong, biased)):
        values = exact(episodes, advantages_of, row["tokens"] / row["batches"])
        for name, value in values.items():
            assert abs(row[name] - value) < 3 * row[f"{name}_se"] + 1e-3, (row, values)
    assert right["signal_se"] < 0.1 * right["signal"]
    assert right["alignment"] > 0.9 > 0.3 > wrong["alignment"]
    assert abs(control["signal"]) < 0.05 * right["signal"]
    assert abs(control["alignment"]) < min(0.3, control["alignment_se"])


@pytest.mark.long
def test_a_run_is_measured_at_its_step_and_is_left_as_it_was(recipe, tmp_path, capsys):
    settings = {"steps": 4, "optimizer.learning_rate": 3e-3, "lora.rank": 2}
    run = tmp_path / "run"
    (tmp_path / "tasks.jsonl").write_text('{"question": "q", "answer": "a"}\n')
    ja.train(recipe, run, settings | {"data.train": str(tmp_path / "tasks.jsonl")})
    before = {file: file.stat().st_mtime_ns for file in run.rglob("*")}
    (untrained,) = signal(capsys, recipe, "--batches", 4, "--config.lora.rank=2")
    (start,) = signal(capsys, run, "--batches", 4, "--step", 0)
    latest, critic = signal(
        capsys, run, "--batches", 4, "--vary", "credit.rule", "outcome", "critic"
    )
    assert start["signal"] == pytest.approx(untrained["signal"], rel=1e-4)
    assert len({row["signal"] for row in (start, latest, critic)}) == 3
    assert {file: file.stat().st_mtime_ns for file in run.rglob("*")} == before


@pytest.mark.long
def test_a_better_teacher_and_counterfactuals_at_unsure_calls_aim_at_the_outcome(
    recipe, tmp_path, capsys
):
    ja.train(recipe, tmp_path, {"steps": 12, "optimizer.learning_rate": 3e-3})
    taught = (f"--config.teacher.source={tmp_path}", "--config.credit.rule=teacher")
    replayed = ("--config.branching.rule=entropy", "--config.credit.rule=counterfactual")
    for flags in (taught, replayed):
        (row,) = signal(capsys, recipe, "--batches", 16, *flags)
        assert row["alignment"] > 0.5, flags


def prefers_b_first(rng):
    """Its replies differ in length, so its result depends on `loss.average`."""
    return [ja.Demonstration("first", "1", [1], CHOICES), ja.Demonstration("second", "2", "a")]


@pytest.mark.long
def test_the_arms_and_the_reference_share_the_warm_start_that_a_run_gets(recipe, tmp_path, capsys):
    (tmp_path / "tasks.jsonl").write_text('{"question": "q", "answer": "a"}\n')
    flags = [
        f"--config.warm_start.source={__name__}:prefers_b_first",
        *("--config.warm_start.steps=3", "--config.warm_start.learning_rate=1e-2"),
        *(f"--config.data.train={tmp_path / 'tasks.jsonl'}", "--config.steps=1"),
    ]
    assert main(["train", str(recipe), "--workdir", str(tmp_path / "run"), *flags]) == 0
    varied = ("--batches", 4, "--vary", "loss.average", "call", "token")
    of_run = signal(capsys, tmp_path / "run", "--step", 0, *varied)
    for ours, theirs in zip(signal(capsys, recipe, *varied, *flags), of_run, strict=True):
        assert ours["signal"] == pytest.approx(theirs["signal"], rel=1e-4)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--vary", "role.temperature", "1", "2"], "cannot vary role.temperature"),
        (["--vary", "branching.rule", "fof", "typo"], "typo"),
        (["--vary", "loss.anchor", "teacher"], "nothing is anchored"),
        (["--vary", "credit.rule", "teacher"], "trains no teacher"),
        (["--batches", "3"], "4 or more"),
        (["--batches", "4", "--config.reward=tests.gradients.test_signal:flat"], "same outcome"),
    ],
)
def test_what_cannot_be_measured_is_refused(recipe, capsys, words, cause):
    assert main(["signal", str(recipe), *words]) == 1
    assert cause in capsys.readouterr().err


def flat(episode, task):
    return 1.0
