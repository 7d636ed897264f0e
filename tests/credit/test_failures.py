"""Failing never pays, under any shipped rule."""

import itertools
from collections import defaultdict

import numpy as np
import pytest

from jaxagents import Fork, Reward, Task
from jaxagents.assembly.method import Method
from jaxagents.config.recipes import build_config
from jaxagents.credit.assignment import RULES
from jaxagents.credit.failures import failure_outcome, lowest_return, score_failures
from jaxagents.credit.groups import candidates
from jaxagents.credit.rules import Batch, episodes_with
from jaxagents.training.annotation import with_teacher, with_values
from jaxagents.types.tree import Episode, Tree
from tests.scripted import call, roll


def random_tree(rng):
    """Forks at both roles, with rewards of any sign. Some episodes fail before the second."""
    episodes, shift = [], rng.choice([-50, -1, 0, 3])
    for branch in range(4):
        first = call("a", branch=((0, branch),), log_probs=(-1.0,))
        for width in range(rng.integers(1, 3)):
            second = call("b", first, branch=((0, branch), (1, width)), log_probs=(-1.0,))
            failed = rng.random() < 0.35
            calls = [first] if failed and rng.random() < 0.3 else [first, second]
            local = {one: {"x": 3 * rng.normal()} for one in calls}
            episode = Episode(None, calls, [], Reward(shift + rng.normal(), local=local))
            episode.status = "failed" if failed else "done"
            episode.grades.update({one: rng.random() for one in calls})
            episode.counterfactuals.update(
                {one: rng.choice([None, 9 * rng.normal()]) for one in calls}
            )
            episodes.append(episode)
    return Tree(Task("q"), episodes)


OPTIONS = [
    ("outcome", {"per": "call"}),
    ("backward", {"aggregate": "min"}),
    ("judge", {"team": 0.4}),
]


@pytest.mark.parametrize(("rule", "options"), [*((rule, {}) for rule in RULES), *OPTIONS])
def test_no_failed_call_has_a_higher_advantage_than_a_finished_one(rule, options):
    def constant(calls):
        return {one: np.full(1, 0.3) for one in calls}

    rng, compared = np.random.default_rng(0), 0
    for estimator, most in itertools.product(("zscore", "mean", "leave_one_out"), (0, -1, 5) * 8):
        settings = {"rule": rule, "options": options, "advantage": estimator}
        method = Method(build_config({"credit": settings, "roles.judge.weights": "frozen"}))
        tree = random_tree(rng)
        score_failures(tree.episodes, failure_outcome(most, lowest_return(tree.episodes)))
        batch = with_teacher(method.batch(1, [tree]), method, constant)
        credits = method.credit(with_values(batch, method, constant, lambda text: [0], 99))
        groups = defaultdict(lambda: ([], []))
        for one, episodes in episodes_with(tree).items():
            # A critic's round has other steps to come if its episode goes on.
            if one in credits and (credits[one].group or one.role == "b"):
                failed = all(episode.status == "failed" for episode in episodes)
                groups[credits[one].group, one.role][failed].append(np.sum(credits[one].advantage))
        for finished, failed in filter(all, groups.values()):
            assert max(failed) <= min(finished) + 1e-9
            compared += 1
    assert compared > 30 or rule in ("candidates", "none")


@pytest.mark.parametrize(
    ("most", "lowest", "outcome"),
    [(0, 0.2, 0), (0, 0, 0), (0, -2, -2.2), (-5, -2, -5), (-1, -2, -2.2), (0, None, 0)],
)
def test_what_a_failure_is_worth(most, lowest, outcome):
    assert failure_outcome(most, lowest) == pytest.approx(outcome)


def test_candidates_before_a_fork_are_compared(chat):
    async def team(team, task):
        drafts = await team.ask("drafter", task.question, n=4)
        await team.ask("editor", drafts[0])

    def by_place(episode, task):
        return Reward(0, local={one: {"x": n} for n, one in enumerate(episode.calls_of("drafter"))})

    (tree,), _ = roll(chat, team, Fork(4, "editor"), reward=by_place)
    credits = candidates(Batch([tree], estimator="mean"))
    drafts = tree.episodes[0].calls_of("drafter")
    assert [credits[one].advantage for one in drafts] == [-1.5, -0.5, 0.5, 1.5]
