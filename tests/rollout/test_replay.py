import asyncio
import itertools
import random
import time
from collections import Counter

import numpy as np
import pytest

from jaxagents.rollout.branching import RULES, Branching, Fork
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task
from tests.scripted import roll

ROLES = ("rewriter", "reranker", "answerer")


async def chain(team, task):
    reply = task.question
    for role in ROLES:
        reply = await team.ask(role, role, reply)
    return reply


async def debate(team, task):
    async def argue(side):
        opening = await team.ask(side, side, task.question)
        return await team.ask(side, "Go on: ", opening)

    return await team.ask("judge", await team.gather(argue("pro"), argue("con")))


def plans(rule, seed=0, probabilities=(0.7, 0.1, 0.2)):
    return RULES[rule](Branching(4, np.random.default_rng(seed), ROLES, probabilities, (2, 2)))


def counts(trees, **wanted):
    calls = (call for tree in trees for call in tree.calls)
    found = Counter(c.role for c in calls if all(getattr(c, k) == v for k, v in wanted.items()))
    return list(found.values())


@pytest.mark.parametrize(
    ("rule", "odds", "sampled", "trained"),
    [
        ("fof", (), [4, 4, 4], [4, 4, 4]),
        ("fof_os", (), [4, 8, 16], [4, 8, 16]),
        ("is", (), [6, 9, 12], [4, 4, 4]),
        ("rr", (1, 0, 0), [4, 4, 4], [4, 4, 4]),
        ("rr", (0, 1, 0), [1, 4, 4], [1, 4, 4]),
        ("rr", (0, 0, 1), [1, 1, 4], [1, 1, 4]),
    ],
)
def test_each_rule_samples_and_trains_the_right_calls(chat, rule, odds, sampled, trained):
    trees, sampler = roll(chat, chain, plans=plans(rule, probabilities=odds))
    assert (counts(trees), counts(trees, trained=True)) == (sampled, trained)
    assert sampler.sampled == len({c.reply.text for t in trees for c in t.calls}) == sum(sampled)
    assert len(sampler.batches) == 3  # Branches decode together, not one after another.


@pytest.mark.parametrize("name", RULES)
def test_each_rule_declares_the_optional_fields_that_it_reads(name):
    read = set()

    class Watched(Branching):
        def __getattribute__(self, field):
            read.add(field)
            return super().__getattribute__(field)

    RULES[name](Watched(4, np.random.default_rng(0), ROLES, (0.7, 0.1, 0.2), (2, 2)))
    assert RULES[name].reads == read & {"probabilities", "factors"}


def test_independent_sampling_trains_groups_of_one_prompt(chat):
    for tree in roll(chat, chain, plans=plans("is"))[0]:
        assert len({(call.role, call.prompt) for call in tree.calls if call.trained}) == 1


def test_round_robin_draws_the_fork_role_by_its_probabilities():
    drawn = Counter(plans("rr", seed)[0].forks[0].role for seed in range(2000))
    assert [drawn[role] / 2000 for role in ROLES] == pytest.approx([0.7, 0.1, 0.2], abs=0.03)


def test_a_fork_inside_a_parallel_debate_resamples_only_what_depends_on_it(chat):
    (tree,), sampler = roll(chat, debate, Fork(3, "pro", turn=1))
    assert Counter(call.role for call in tree.calls) == {"pro": 1 + 3, "con": 2, "judge": 3}
    assert sampler.sampled == 9
    for episode in tree.episodes:
        _, pro, _, con, judge = episode.calls
        assert con is tree.episodes[0].calls[3]
        assert judge.parents == (pro, con)
        assert pro.reply.text + con.reply.text in chat.vocabulary.decode(judge.prompt)


def test_a_fork_at_the_start_makes_parallel_openings_differ_together(chat):
    (tree,), sampler = roll(chat, debate, Fork(3))
    assert (len(tree.episodes), sampler.sampled) == (3, 15)


def test_forks_side_by_side_do_not_multiply(chat):
    (tree,), _ = roll(chat, debate, Fork(2, "pro"), Fork(3, "con"))
    assert counts([tree]) == [2 * 2, 3 * 2, 1 + 1 + 2]


def test_an_explicit_dependency_list_narrows_a_fork(chat):
    async def team_function(team, task):
        plan = await team.ask("planner", "plan")
        draft = await team.ask("writer", plan)
        check = await team.ask("checker", "check", plan, after=[plan])
        return await team.ask("editor", draft, check)

    (tree,), _ = roll(chat, team_function, Fork(3, "writer"))
    assert counts([tree]) == [1, 3, 1, 3]
    assert [call.role for call in tree.episodes[0].calls[-1].parents] == ["writer", "checker"]


def test_replies_depend_on_their_place_and_not_on_the_clock_or_the_batch(chat):
    async def team_function(team, task):
        async def branch(number):
            await team.use(lambda: time.sleep(random.random() / 100))
            return (await team.ask("worker", number)).text

        return await team.gather(*map(branch, range(4)))

    def results(tasks):
        trees, sampler = roll(chat, team_function, Fork(2), tasks=[Task("q")] * tasks)
        return [e.result for e in trees[0].episodes], [[r.seed for r in b] for b in sampler.batches]

    assert results(3) == results(3)
    assert results(3)[0] == results(1)[0]


def test_a_shared_tool_runs_once_and_each_branch_gets_its_own_copy(chat):
    runs = []

    async def team_function(team, task):
        notes = await team.use(lambda: runs.append(1) or ["found"])
        notes.append((await team.ask("reader", notes[0])).text)
        return notes

    (tree,), _ = roll(chat, team_function, Fork(4))
    assert (len(runs), [len(episode.result) for episode in tree.episodes]) == (1, [2] * 4)


def test_a_team_that_is_not_deterministic_is_named_even_if_it_hides_errors(chat):
    counter = itertools.count()

    async def team_function(team, task):
        try:
            await team.ask("drifter", next(counter))
            await team.ask("forked", "x")
        except Exception:
            return "hidden"

    with pytest.raises(UserError, match=r"'drifter' at place 0.*not deterministic"):
        roll(chat, team_function, Fork(2, "forked"))


def test_other_races_are_refused(chat):
    async def team_function(team, task):
        await asyncio.gather(team.ask("a", "x"), team.ask("b", "y"))

    with pytest.raises(UserError, match=r"team\.gather"):
        roll(chat, team_function)


def test_a_bug_in_a_team_is_raised_as_it_is(chat):
    async def team_function(team, task):
        async def broken():
            return (await team.ask("a", "x")).txet

        await team.gather(broken(), team.ask("b", "y"))

    with pytest.raises(AttributeError, match="txet"):
        roll(chat, team_function, Fork(2))


def test_candidates_and_choices(chat):
    async def team_function(team, task):
        drafts = await team.ask("writer", "x", n=3)
        return drafts, await team.ask("picker", drafts, choices=["a", "a,b", "b", "a"], pick=3)

    for episode in roll(chat, team_function, Fork(20))[0][0].episodes:
        drafts, reply = episode.result
        assert len({draft.text for draft in drafts}) == len(set(reply.picked)) == 3
        assert reply.text == ", ".join(["a", "a,b", "b", "a"][index] for index in reply.picked)
        assert len(episode.calls[-1].parents) == 3


def test_the_team_never_sees_gold(chat):
    async def team_function(team, task):
        return task

    task = Task("q", ("gold",), "7", info={"open": 1}, evidence=("e",), gold={"tests": "t"})
    (tree,), _ = roll(chat, team_function, tasks=[task], reward=lambda e, t: len(t.gold))
    assert tree.episodes[0].result == Task("q", id="7", info={"open": 1})
    assert tree.episodes[0].reward.outcome == 1


def test_each_episode_has_its_own_copy_of_the_tasks_info(chat):
    async def team_function(team, task):
        task.info["memory"].append((await team.ask("role", "x")).text)
        return len(task.info["memory"])

    (tree,), _ = roll(chat, team_function, Fork(3), tasks=[Task("q", info={"memory": []})])
    assert ([e.result for e in tree.episodes], tree.task.info) == ([1, 1, 1], {"memory": []})
