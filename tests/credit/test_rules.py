import random
from collections import Counter

import numpy as np
import pytest

from jaxagents.credit.advantages import advantages
from jaxagents.credit.assignment import RULES, assign_credit, with_shuffled_rewards
from jaxagents.credit.backward import backward, shared_rewards
from jaxagents.credit.groups import outcome
from jaxagents.credit.rules import Batch
from jaxagents.types.tree import Episode, Reward, Task, Tree
from tests.scripted import call, tree_of_outcomes

ROLES = ("rewriter", "reranker", "answerer")
F1 = (1, 0.5, 0, 0.5)


def worked_tree(lone_rewriter=None):
    episodes = []
    for number, f1 in enumerate(F1):
        rewriter = lone_rewriter or call("rewriter")
        reranker = call("reranker", rewriter)
        answerer = call("answerer", reranker)
        local = {1: {reranker: {"format": -0.5}}, 2: {"answerer": {"format": -1}}}.get(number, {})
        episodes.append(Episode(None, [rewriter, reranker, answerer], [], Reward(f1, local=local)))
    return Tree(Task("q"), episodes)


def given(credits, tree, role="role"):
    return [credits[c].advantage if c in credits else None for c in tree.calls if c.role == role]


def test_equal_rewards_give_exact_zeros():
    for estimator in ("zscore", "mean", "leave_one_out"):
        assert advantages([0.35] * 8, estimator) == [0.0] * 8
        assert advantages([0.7], estimator) == [0.0]
        assert advantages([0.1 + 0.2, 0.3], estimator) == [0.0, 0.0]


def test_estimators():
    assert advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert advantages([1, 0, 0, 0], "mean") == [0.75, -0.25, -0.25, -0.25]
    assert advantages([1, 0, 0, 0], "leave_one_out") == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])


@pytest.mark.parametrize("rule", [backward, outcome])
def test_the_worked_case_of_fork_on_first(rule):
    tree = worked_tree()
    credits = rule(Batch([tree]))
    expected = (
        [1.2247, 0, -1.2247, 0],
        [1.3056, -0.7833, -0.7833, 0.2611],
        [0.8660, 0.2887, -1.4434, 0.2887],
    )
    for role, values in zip(ROLES, expected, strict=True):
        assert given(credits, tree, role) == pytest.approx(values, abs=1e-4)


def test_a_call_before_the_fork_earns_the_mean_and_no_penalty_of_others():
    lone = call("rewriter", branch=())
    assert backward(Batch([worked_tree(lone)]))[lone].reward == 0.5
    assert backward(Batch([worked_tree(lone)]), aggregate="max")[lone].reward == 1


def test_rewards_flow_back_along_edges_not_episodes():
    root = call("a")
    wide, narrow = call("b", root), call("b", root)
    paths = [(wide, 1), (wide, 1), (wide, 1), (narrow, 0)]
    episodes = [Episode(None, [root, b, call("c", b)], [], Reward(r)) for b, r in paths]
    assert shared_rewards(Tree(Task("q"), episodes))[root] == 0.5


@pytest.mark.parametrize(("count", "sizes"), [(3, [3]), (8, [4, 4]), (11, [4, 7])])
def test_lone_calls_are_pooled_by_role_and_a_remainder_joins_the_last_group(count, sizes):
    lone = [call("rewriter", branch=()) for _ in range(count)]
    credits = backward(Batch([worked_tree(one) for one in lone], group_size=4))
    assert sorted(Counter(credits[one].group for one in lone).values()) == sizes
    roles_of_group = {}
    for one, credit in credits.items():
        roles_of_group.setdefault(credit.group, set()).add(one.role)
    assert all(len(roles) == 1 for roles in roles_of_group.values())


@pytest.mark.parametrize("rule", [backward, outcome])
def test_tasks_with_the_same_text_stay_apart_in_any_order(rule):
    trees = [tree_of_outcomes([1, 1, 1]), tree_of_outcomes([0, 0, 0]), worked_tree()]
    before = rule(Batch(trees))
    assert given(before, trees[0]) == given(before, trees[1]) == [0, 0, 0]
    shuffled = [Tree(t.task, random.Random(0).sample(t.episodes, len(t.episodes))) for t in trees]
    for one, credit in rule(Batch(shuffled[::-1])).items():
        assert credit.advantage == pytest.approx(before[one].advantage)


@pytest.mark.parametrize("rule", [backward, outcome])
def test_an_outage_is_not_a_wrong_answer(rule):
    tree = tree_of_outcomes([1, None, 0])
    assert given(rule(Batch([tree], estimator="mean")), tree) == [0.5, None, -0.5]


def test_each_role_may_have_its_own_rule():
    def constant(batch):
        return {one: 2.0 for tree in batch.trees for one in tree.calls}

    tree, rules = worked_tree(), dict(zip(ROLES, (RULES["none"], constant, backward), strict=True))
    credits = assign_credit(Batch([tree]), rules.get)
    assert [given(credits, tree, role)[0] for role in ROLES] == [
        None,
        2,
        pytest.approx(0.866, 1e-3),
    ]


def test_the_control_deals_the_same_outcomes_to_other_episodes():
    trees = [tree_of_outcomes(range(start, start + 4)) for start in (0, 4, 8)]
    dealt = with_shuffled_rewards(trees, np.random.default_rng(0))
    outcomes = [episode.reward.outcome for tree in dealt for episode in tree.episodes]
    assert outcomes != sorted(outcomes) == list(range(12))
    assert [episode.reward.outcome for episode in trees[0].episodes] == [0, 1, 2, 3]


def test_the_control_deals_out_a_judges_grades_too():
    trees = [tree_of_outcomes([0] * 12)]
    for grade, episode in enumerate(trees[0].episodes):
        episode.grades[episode.calls[0]] = grade
    (dealt,) = with_shuffled_rewards(trees, np.random.default_rng(0))
    grades = [episode.grades[episode.calls[0]] for episode in dealt.episodes]
    assert grades != sorted(grades) == list(range(12))


def test_an_episode_without_the_role_is_no_member_of_its_local_group():
    tree = tree_of_outcomes([0, 0, 0])
    for episode in tree.episodes[:2]:
        episode.calls.append(call("helper"))
        episode.reward = Reward(0, local={"helper": {"cost": -1}})
    credits = RULES["local"](Batch([tree], roles=frozenset({"helper"})))
    assert [credit.advantage for credit in credits.values()] == [0, 0]
