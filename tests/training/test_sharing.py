"""What hosts tell each other of their trees is enough for credit, divisors and metrics."""

import json

import numpy as np
import pytest

from jaxagents import ActionError, Fork, Reward, Task
from jaxagents.assembly.method import Method
from jaxagents.config.recipes import build_config
from jaxagents.credit.assignment import RULES
from jaxagents.credit.critics import central
from jaxagents.credit.rules import Batch, declaration_of
from jaxagents.distributed.exchange import balanced
from jaxagents.distributed.wire import from_outline, from_wire, to_outline, to_wire
from jaxagents.training.metrics import rollout_metrics
from jaxagents.types.tree import Passage
from tests.scripted import roll


async def team(team, task):
    drafts = await team.ask("writer", task.question, n=2)
    await team.use(lambda: (Passage("a", "b"), drafts[0]))
    verdict = await team.ask("editor", drafts, choices=["no", "yes", "yet"])
    if verdict.text == "no":
        raise ActionError
    return drafts[1]


def reward(episode, task):
    local = {call: {"length": len(call.reply.ids) / 9} for call in episode.calls}
    return Reward(int(episode.result.text) % 5, {"part": 1}, local)


@pytest.fixture
def trees(chat):
    tasks = [Task("a secret question"), Task("another")]
    trees, _ = roll(chat, team, Fork(2), Fork(3, "editor"), tasks=tasks, reward=reward)
    for episode in (episode for tree in trees for episode in tree.episodes):
        for notes in (episode.grades, episode.counterfactuals):
            notes.update({call: sum(call.reply.ids) % 3 for call in episode.calls})
    return trees


def through(write, read, trees):
    return [read(json.loads(json.dumps(write(tree))), tree.task) for tree in trees]


@pytest.mark.parametrize(
    "rule", [name for name, rule in RULES.items() if declaration_of(rule).reach == "numbers"]
)
def test_outlines_give_the_same_table_and_metrics(trees, rule):
    def of(trees):
        method = Method(build_config({"credit.rule": rule, "roles.judge.weights": "frozen"}))
        credits = method.credit(batch := method.batch(1, trees))
        table = [(t.advantage.item(), t.policy_weight) for t in method.loss_table(batch, credits)]
        metrics = rollout_metrics(trees, credits).items()
        return table, {name: value for name, value in metrics if "commonest" not in name}

    assert of(through(to_outline, from_outline, trees)) == of(trees)


def test_an_outline_holds_no_ids_and_no_text(trees):
    sent = json.dumps(to_outline(trees[0]))
    for call in trees[0].episodes[0].calls_of("writer"):
        assert call.reply.text not in sent
        assert str(list(call.reply.ids))[1:-1] not in sent
        assert str(list(call.prompt[:4]))[1:-1] not in sent


def test_the_central_critic_reads_the_same_on_another_host(trees, chat):
    def inputs(trees):
        return list(
            declaration_of(central).critic_inputs(Batch(trees), chat.vocabulary.encode).values()
        )

    assert inputs(through(to_wire, from_wire, trees)) == inputs(trees)


@pytest.mark.parametrize(
    ("samplers", "learners"), [((0, 1, 2, 3), (0, 1, 2, 3)), ((3,), (0, 1, 2))]
)
def test_hosts_get_even_loads_and_few_trees_move(samplers, learners):
    rng = np.random.default_rng(0)
    for _ in range(20):
        tokens = rng.lognormal(8, 0.8, 128).astype(int)
        homes = [samplers[n % len(samplers)] for n in range(128)]
        owners = np.array(balanced(tokens.tolist(), homes, learners))
        loads = [tokens[owners == host].sum() for host in learners]
        assert (sum(loads), max(loads) <= 1.05 * np.mean(loads)) == (tokens.sum(), True)
        assert samplers != learners or (owners != homes).sum() <= 6
