import pytest

from jaxagents.config.recipes import build_config
from jaxagents.config.roles import Role
from jaxagents.rollout.config import RolloutConfig
from jaxagents.runs.scores import macro_mean, paired_gain
from jaxagents.teams.answers import answer_reward
from jaxagents.training import evaluation
from jaxagents.training.corpora import Corpora
from jaxagents.training.datasets import Dataset
from jaxagents.training.evaluation import evaluate
from jaxagents.types.tree import Task
from tests.scripted import Scripted


async def direct(team, task):
    await team.use(lambda: 1 / (task.question != "outage"))
    return await team.ask("answerer", task.question)


def scored(chat, tasks, replies, **overrides):
    config, replies = build_config({}, overrides), iter(replies)
    setting = RolloutConfig(direct, answer_reward, chat, default_role=Role(max_prompt_tokens=50))
    sampler = Scripted(chat.vocabulary, lambda prompt, rng: next(replies))
    return evaluate(setting, sampler, Dataset("set", tasks), Corpora(config), config)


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


def test_an_overflow_stays_in_the_denominator_and_an_outage_does_not(chat):
    tasks = [Task("q", "yes"), Task("q" * 99, "yes"), Task("outage", "yes")]
    summary = scored(chat, tasks, ["yes"]).summary
    assert [summary[key] for key in ("n", "score", "f1", "failed", "excluded")] == [
        2,
        0.5,
        0.5,
        1,
        1,
    ]


def test_sets_weigh_equally_in_the_macro_mean(chat):
    sets = [scored(chat, questions(10), ["yes"] * 10), scored(chat, questions(90), ["no"] * 90)]
    assert macro_mean([done.summary for done in sets])["score"] == 0.5


def test_a_gain_is_paired_by_task(chat):
    before = scored(chat, questions(4), ["yes", "yes", "no", "no"]).items
    after = scored(chat, questions(4), ["yes", "yes", "no", "yes"]).items
    assert paired_gain(after[::-1], before) == {"gain": 0.25, "gain_se": 0.25}
