from types import SimpleNamespace

import pytest

from jaxagents import ActionError, Outage, trimmable
from jaxagents.assembly.datasets import Dataset
from jaxagents.assembly.setup import Setup
from jaxagents.config.recipes import build_config
from jaxagents.data.seen import SeenQuestions
from jaxagents.inference import evaluation
from jaxagents.inference.evaluation import Evaluator
from jaxagents.models.sharding import make_mesh
from jaxagents.runs.logs.reader import best_steps
from jaxagents.runs.logs.scores import History, macro_mean, paired_gain
from jaxagents.types.tree import Task
from tests.scripted import Scripted


def look_up(question):
    if question == "outage":
        raise Outage("the service is down")


async def direct(team, task):
    await team.use(look_up, task.question)
    reply = await team.ask("answerer", task.question)
    if reply.text == "crash":
        raise ActionError
    return reply


def scored(chat, tasks, replies, trained_on=(), history=None, **overrides):
    config = build_config({"team": direct, "role.max_prompt_tokens": 50}, overrides)
    replies, seen = iter(replies), SeenQuestions.of_tasks(trained_on)
    models = SimpleNamespace(chats={"": chat}, main=SimpleNamespace(sampler_mesh=make_mesh(fsdp=1)))
    evaluator = Evaluator(Setup(config), models, seen)
    engine = Scripted(chat.vocabulary, lambda prompt, rng: next(replies))
    return evaluator.evaluate(engine, evaluator.held_out(Dataset("set", tasks)), history)


def questions(count):
    return [Task("q", "yes", id=str(number)) for number in range(count)]


def test_an_uneven_last_batch_is_counted_once(chat, monkeypatch):
    monkeypatch.setattr(evaluation, "_EPISODES_AT_ONCE", 4)
    done = scored(chat, questions(5), ["yes", "no", "no", "no", "yes"])
    assert (done.summary["n"], done.summary["metric"]) == (5, "hotpotqa_f1")
    assert done.summary["score"] == done.summary["em"] == done.summary["f1"] == 0.4
    assert done.summary["score_se"] == pytest.approx(0.244949, abs=1e-6)
    assert [item["predictions"] for item in done.items[:2]] == [["yes"], ["no"]]


def test_avg_and_pass_at_k(chat):
    summary = scored(chat, questions(1), ["yes", "no", "no", "no"], **{"eval.samples": 4}).summary
    assert (summary["n"], summary["score"], summary["pass"], summary["calls"]) == (1, 0.25, 1, 1)


def test_pass_all_needs_every_sample_of_a_task(chat):
    summary = scored(chat, questions(2), ["yes", "yes", "yes", "no"], **{"eval.samples": 2}).summary
    assert (summary["score"], summary["pass"], summary["pass_all"]) == (0.75, 1, 0.5)
    assert "pass_all" not in scored(chat, questions(1), ["yes"]).summary


def test_an_overflow_and_an_outage_both_count_as_failures_and_are_told_apart(chat):
    tasks = [Task("q", "yes"), Task("q" * 99, "yes"), Task("outage", "yes"), Task("q", "yes")]
    done = scored(chat, tasks, ["yes", "yes"])
    fields = ("n", "score", "f1", "pass", "failed", "excluded", "failed_share")
    assert [done.summary[key] for key in fields] == [4, 0.5, 0.5, 0.5, 1, 1, 0.5]
    assert [item["excluded"] for item in done.items] == [0, 0, 1, 0]


def test_a_lost_episode_scores_below_a_finished_one_under_a_negative_reward(chat):
    done = scored(chat, [Task("q"), Task("outage"), Task("q")], ["10", "10"], reward=cost)
    assert [item["measures"]["score"] for item in done.items] == [-10, -11, -10]


async def reads_twice(team, task):
    await team.ask("reader", trimmable(task.question))
    return await team.ask("answerer", trimmable(task.question))


@pytest.mark.parametrize(
    ("settings", "sampled", "trimmed"),
    [({}, False, 2), ({"eval.sample": True}, True, 2), ({"eval.samples": 3}, True, 6)],
)
def test_a_summary_says_if_it_sampled_and_how_many_prompts_lost_text(
    chat, settings, sampled, trimmed
):
    tasks = [Task("long " * 50, "yes"), Task("short", "yes")]
    summary = scored(chat, tasks, ["yes"] * 12, team=reads_twice, **settings).summary
    assert (summary["sampled"], summary["trimmed"]) == (sampled, trimmed)


def test_sets_weigh_equally_in_the_macro_mean(chat):
    sets = [scored(chat, questions(10), ["yes"] * 10), scored(chat, questions(90), ["no"] * 90)]
    assert macro_mean([done.summary for done in sets])["score"] == 0.5


def test_a_gain_is_paired_by_task(chat):
    before = scored(chat, questions(4), ["yes", "yes", "no", "no"]).items
    after = scored(chat, questions(4), ["yes", "yes", "no", "yes"]).items
    assert paired_gain(after[::-1], before) == {"gain": 0.25, "gain_se": 0.25}


def cost(episode, task):
    return -int(episode.result.text)


def test_a_failure_reward_that_was_set_holds(chat):
    settings = {"reward": cost, "rollout.failure_reward": -5}
    assert scored(chat, questions(20), ["1"] + ["crash"] * 19, **settings).summary["score"] == -4.8


@pytest.mark.parametrize("later", [["1", "crash"], ["crash", "crash"]])
def test_crashing_on_a_hard_task_is_no_gain(chat, later):
    before = scored(chat, questions(2), ["1", "100"], reward=cost)
    after = scored(chat, questions(2), later, history=History([before.summary]), reward=cost)
    assert after.summary["score"] < before.summary["score"]
    assert paired_gain(after.items, before.items)["gain"] < 0


def test_finishing_a_hard_task_is_no_loss(chat):
    before = scored(chat, questions(2), ["1", "crash"], reward=cost)
    after = scored(chat, questions(2), ["1", "100"], history=History([before.summary]), reward=cost)
    assert paired_gain(after.items, before.items)["gain"] == pytest.approx(5)
    logged = [before.summary | {"step": 0}, after.summary | {"step": 9}]
    assert best_steps([line | {"picks_best": True} for line in logged]) == {9}


def test_training_questions_are_left_out_and_counted_unless_there_are_no_others(chat):
    tasks = [Task("One?", "yes"), Task("two", "yes"), Task("three", "yes")]
    half = scored(chat, tasks, ["no", "yes"], trained_on=[Task("ONE")]).summary
    assert [half[key] for key in ("n", "score", "left_out", "seen")] == [2, 0.5, 1, False]
    whole = scored(chat, tasks, ["yes"] * 3, trained_on=tasks).summary
    assert [whole[key] for key in ("n", "score", "left_out", "seen")] == [3, 1, 0, True]
