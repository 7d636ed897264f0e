from functools import partial

import pytest

from jaxagents import Batch, Fork, Plan, Task
from jaxagents.config.roles import Role
from jaxagents.credit.groups import counterfactual, joint, judge
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.counterfactual import outcome_without
from jaxagents.rollout.judging import grade_trajectories
from jaxagents.rollout.runner import Rollout, roll_out
from tests.scripted import Scripted
from tests.servers import answering, completion


def annotated(chat, team, reward, annotator, **settings):
    sampler = Scripted(chat.vocabulary)
    seed = Rollout(Task("q"), (0,), Plan((Fork(8),)), lambda role: [annotator])
    return roll_out(RolloutConfig(team, reward, {"": chat}, **settings), sampler, [seed])[
        0
    ], sampler


@pytest.mark.parametrize("replace", ["noop", "sample"])
def test_an_idle_role_gets_no_counterfactual_credit_but_does_get_joint_credit(chat, replace):
    uses = []

    async def team(team, task):
        work, _ = await team.gather(team.ask("worker", "q"), team.ask("idle", "q"))
        await team.use(lambda: uses.append(1))
        return work.text, (await team.ask("closer", work)).text

    def reward(episode, task):
        return sum(int(text or 0) for text in episode.result) / 10**9

    tree, sampler = annotated(chat, team, reward, partial(outcome_without, replace=replace))
    idle, worker = ([e.calls_of(role)[0] for e in tree.episodes] for role in ("idle", "worker"))
    credits = counterfactual(Batch([tree]))
    assert [credits[call].advantage for call in idle] == [0] * 8
    assert all(credits[call].advantage for call in worker)
    assert all(joint(Batch([tree]))[call].advantage for call in idle)
    # Only the replaced calls, and the closer after a changed prompt, are sampled again.
    assert sampler.sampled == 8 * (3 + 1 + 3 * (replace == "sample"))
    assert len(uses) == 8
    if replace == "noop":  # The closer keeps its random key, so the difference is the worker's own.
        rewards = [int(call.reply.text) / 10**9 for call in worker]
        assert [credits[call].reward for call in worker] == pytest.approx(rewards)


def test_the_worked_difference_rewards(chat):
    async def team(team, task):
        return await team.gather(team.ask("a", "q"), team.ask("b", "q"))

    def reward(episode, task):
        return 1.0 if episode.result[0].text else 0.25

    tree, _ = annotated(chat, team, reward, partial(outcome_without, replace="noop"))
    credits = counterfactual(Batch([tree]))
    assert [credits[call].reward for call in tree.episodes[0].calls] == [0.75, 0]


def test_a_judge_grades_each_stint_and_all_of_a_tasks_stints_are_one_group(chat):
    async def team(team, task):
        async def trajectory(name):
            return await team.ask("searcher", name, await team.ask("searcher", name))

        return await team.gather(trajectory("x"), trajectory("y"))

    grade, roles = (
        partial(grade_trajectories, rubric="[{given}] {reply}?"),
        {"judge": Role(weights="frozen")},
    )
    tree, sampler = annotated(chat, team, lambda episode, task: 1, grade, roles=roles)
    asked = [request for batch in sampler.batches for request in batch if request.choices]
    assert len(asked) == 16
    assert chat.vocabulary.decode(asked[0].prompt).count("<|im_start|>") == 2
    credits = judge(Batch([tree]), judged=0.5, team=0.4)
    assert len({credit.group for credit in credits.values()}) == 1
    assert 1 < len({c.reward for c in credits.values()}) <= 5
    for first, second in (
        trajectory for e in tree.episodes for trajectory in e.trajectories_of("searcher")
    ):
        assert credits[first] == credits[second]
        assert round(credits[first].reward, 3) in (0.4, 0.525, 0.65, 0.775, 0.9)


def test_a_judge_that_gives_no_grade_fails_the_episode(chat):
    async def team(team, task):
        return await team.ask("searcher", "q")

    with answering(completion("Score: 3")) as (url, _):
        roles = {"judge": Role(weights="endpoint", url=url, model="m")}
        grade = partial(grade_trajectories, rubric="{given}{reply}")
        tree, _ = annotated(chat, team, lambda episode, task: 1, grade, roles=roles)
    assert {episode.error for episode in tree.episodes} == {
        "ActionError: The judge gave no grade: 'Score: 3'"
    }
    assert {episode.status for episode in tree.episodes} == {"failed"}
