"""Which errors are outages, how they are tried again, and who is blamed when they last."""

import asyncio
import errno
import os
import random
import socket
import subprocess
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import pytest

import jaxagents as ja
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.runner import Rollout, roll_out
from jaxagents.support.threads import queueing
from tests.digits import digits_config, guess, numbers
from tests.rollout.test_failures import EIGHT, answered, statuses
from tests.scripted import Scripted, roll

MANY = [ja.Task(str(number)) for number in range(40)]


def after_a_reply(function):
    async def team(team, task):
        await team.ask("role", task.question)
        return await function(team, task)

    return team


def using(function):
    return after_a_reply(lambda team, task: team.use(function, task.question))


def failing(trees):
    return {t.task.question: t.episodes[0].status for t in trees if t.episodes[0].status != "done"}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Path("no such file").read_text(),
        lambda: Path("/").read_text(),
        lambda: Path("x" * 5000).read_text(),
        lambda: subprocess.run(["no such program"]),
        lambda: os.rmdir(Path(__file__).parent),
    ],
    ids=["missing", "folder", "long name", "program", "not empty"],
)
def test_an_error_about_a_local_file_or_program_is_the_tools_own(chat, mistake):
    tries = []

    @after_a_reply
    async def team(team, task):
        try:
            return await team.use(lambda: tries.append(1) or mistake())
        except OSError as error:
            return error.errno

    ((episode,),) = (tree.episodes for tree in roll(chat, team)[0])
    assert (episode.status, episode.result in errno.errorcode, len(tries)) == ("done", True, 1)


@pytest.mark.parametrize(
    "error",
    [
        ConnectionRefusedError(),
        socket.gaierror(-2, "no such host"),
        OSError(errno.EHOSTUNREACH, "no route"),
        OSError(errno.ENOSPC, "the disk is full", "out.txt"),
        ja.Outage("down"),
    ],
)
def test_a_service_that_is_down_for_all_is_tried_three_times_and_fails_nobody(chat, error):
    tries = Counter()

    def service(question):
        tries[question] += 1
        raise error

    assert statuses(roll(chat, using(service), tasks=EIGHT)[0]) == ["excluded"] * 8
    assert set(tries.values()) == {3}


def test_a_reward_that_cannot_open_a_file_stops_the_run(chat):
    with pytest.raises(ja.UserError, match="FileNotFoundError"):
        roll(chat, using(str), reward=lambda episode, task: len(Path("unwritten").read_text()))


def test_an_outage_that_passes_costs_nothing_and_no_answered_call_is_repeated(chat):
    tries = Counter()

    def service(question):
        tries[question] += 1
        if tries[question] <= int(question) % 3:
            raise ConnectionError

    assert statuses(roll(chat, using(service), tasks=EIGHT)[0]) == ["done"] * 8
    assert tries == {str(n): n % 3 + 1 for n in range(8)}


def test_a_team_that_is_not_scored_never_repeats_a_call(chat):
    tries = []

    def send(question):
        tries.append(question)
        raise ConnectionError

    trees = roll_out(
        RolloutConfig(using(send), None, {"": chat}),
        Scripted(chat.vocabulary),
        [Rollout(EIGHT[0], ())],
    )
    assert (statuses(trees), tries) == (["excluded"], ["0"])


@pytest.mark.parametrize("bad", [{"0"}, {"7"}, {"2", "3", "6", "7"}], ids=["first", "last", "half"])
@pytest.mark.parametrize("error", [answered(500), httpx.ReadError("reset"), ja.Outage("no")])
def test_a_fault_that_follows_the_reply_fails_its_episode_even_if_it_is_caught(chat, bad, error):
    async def service(question):
        if question in bad:
            raise error

    @after_a_reply
    async def team(team, task):
        try:
            await team.use(service, task.question)
        except Exception:
            return "a guess"

    trees, _ = roll(chat, team, tasks=EIGHT)
    assert failing(trees) == dict.fromkeys(bad, "failed")
    assert "while other calls were answered" in trees[int(min(bad))].episodes[0].error


@pytest.mark.parametrize("where", ["tool", "reward"])
def test_a_deadline_that_only_some_replies_miss_fails_those(chat, where):
    @ja.tool(timeout=0.2)
    async def work(*given):
        question = given[-1] if where == "tool" else given[-1].question
        return await asyncio.sleep(9 * (question in "257"), 1.0)

    team, reward = (using(work), None) if where == "tool" else (using(str), work)
    assert failing(roll(chat, team, tasks=EIGHT, reward=reward)[0]) == dict.fromkeys(
        "257", "failed"
    )


@pytest.mark.parametrize("hangs", [False, True], ids=["refuses", "hangs"])
def test_a_service_that_goes_down_in_the_middle_of_a_step_fails_nobody(chat, hangs):
    served = []

    @ja.tool(timeout=0.2)
    async def service(question):
        if len(served) == 30:
            await asyncio.sleep(9 * hangs)
            raise ConnectionError
        served.append(question)

    assert statuses(roll(chat, using(service), tasks=MANY)[0]) == ["done"] * 30 + ["excluded"] * 10


def test_a_service_that_comes_back_after_the_last_try_fails_nobody(chat):
    tries = []

    async def service(question):
        tries.append(question)
        if len(tries) <= 3 * 4:
            raise ConnectionError

    @after_a_reply
    async def team(team, task):
        if int(task.question) >= 4:  # These reach the tool later.
            await team.ask("role", "wait")
        await team.use(service, task.question)

    assert statuses(roll(chat, team, tasks=EIGHT)[0]) == ["excluded"] * 4 + ["done"] * 4


def test_a_few_answers_that_needed_no_service_do_not_vouch_for_it(chat):
    async def judged(episode, task):
        if task.question not in ("7", "31"):  # Those two are malformed, and need no judge.
            raise ConnectionError
        return 0.0

    assert Counter(statuses(roll(chat, using(str), tasks=MANY, reward=judged)[0])) == {
        "excluded": 38,
        "done": 2,
    }

    async def down(queries, k):
        raise ConnectionError

    @after_a_reply
    async def searching(team, task):
        await team.search([task.question] * (int(task.question) % 2))

    trees, _ = roll(chat, searching, tasks=EIGHT, open_search=lambda: down)
    assert statuses(trees) == ["done", "excluded"] * 4


def test_calls_that_were_under_way_when_a_service_went_down_do_not_vouch_for_it(chat):
    async def service(question):
        if int(question) >= 30:
            raise ConnectionError
        await asyncio.sleep(0.02)

    assert statuses(roll(chat, using(service), tasks=MANY)[0]) == ["done"] * 30 + ["excluded"] * 10


def test_behind_the_gateway_a_tool_has_its_own_deadline_and_tries(chat):
    async def work(question):
        await asyncio.sleep(9 * (question == "2"))

    @after_a_reply
    async def team(team, task):
        await team.gateway()
        await team.use(work, task.question)

    assert failing(roll(chat, team, tasks=EIGHT, tool_timeout=0.3)[0]) == {"2": "failed"}


def test_an_environment_that_missed_its_deadline_is_still_closed(chat):
    closed = threading.Semaphore(0)

    class Slow:
        def step(self):
            time.sleep(0.4)

        def close(self):
            closed.release()

    @after_a_reply
    async def team(team, task):
        await team.env(Slow).step()

    assert statuses(roll(chat, team, tool_timeout=0.2)[0]) == ["excluded"]
    assert [closed.acquire(timeout=5) for _ in range(3)] == [True] * 3


def test_a_rate_limit_or_a_flaky_service_fails_nobody(chat):
    async def limited(question):
        if question in "25":
            raise answered(429)

    assert failing(roll(chat, using(limited), tasks=EIGHT)[0]) == dict.fromkeys("25", "excluded")
    rng = random.Random(0)

    async def flaky(question):
        if rng.random() < 0.5:
            raise answered(503)

    assert set(statuses(roll(chat, using(flaky), tasks=MANY)[0])) == {"done", "excluded"}


def test_a_fault_before_the_first_reply_is_no_replys(chat):
    async def service(question):
        if question == "2":
            raise ConnectionError

    async def opens_with_it(team, task):
        await team.use(service, task.question)

    assert failing(roll(chat, opens_with_it, tasks=EIGHT)[0]) == {"2": "excluded"}


def test_one_service_is_not_vouched_for_by_another(chat):
    async def down(question):
        raise ConnectionError

    @after_a_reply
    async def team(team, task):
        await team.use(down if int(task.question) % 2 else str, task.question)

    assert statuses(roll(chat, team, tasks=EIGHT)[0]) == ["done", "excluded"] * 4


def test_a_wait_for_the_sandbox_is_no_missed_deadline(chat):
    one_at_a_time, runs = threading.Lock(), []

    @ja.tool(timeout=0.5)
    def program(question):
        with queueing():
            one_at_a_time.acquire()
        runs.append(time.sleep(0.12))
        one_at_a_time.release()

    assert (statuses(roll(chat, using(program), tasks=EIGHT)[0]), len(runs)) == (["done"] * 8, 8)


class Ledger:
    """It changes before it fails, as a real environment may."""

    def __init__(self, faults, noisy=False):
        self.faults, self.total, self.noisy = faults, 0, noisy

    def add(self, amount):
        self.total += amount
        if self.faults[amount]:
            self.faults[amount] -= 1
            raise ConnectionError
        return self.total + self.noisy * random.random()


@pytest.mark.parametrize(
    ("faults", "noisy", "status"),
    [(2, False, "done"), (9, False, "failed"), (2, True, "excluded"), (9, True, "failed")],
)
def test_an_environment_is_built_anew_for_another_try(chat, faults, noisy, status):
    left = Counter({10: faults})

    @after_a_reply
    async def team(team, task):
        ledger = team.env(Ledger, left, noisy)
        await ledger.add(1)
        await ledger.add(10 + int(task.question))
        return await ledger.add(100)

    trees, _ = roll(chat, team, tasks=EIGHT)
    assert statuses(trees) == [status] + ["done"] * 7
    assert trees[0].episodes[0].result == (111 if status == "done" else None)


@pytest.mark.long
def test_training_teaches_a_policy_to_name_files_that_exist(tmp_path):
    for name in "0123456":
        (tmp_path / name).write_text("ok")

    async def team(team, task):
        name = await guess(team, task)
        return await team.use(lambda name: (tmp_path / name).read_text(), name)

    changes = {"team": team, "reward": lambda episode, task: 1.0, "optimizer.learning_rate": 3e-3}
    trainer = ja.Trainer.from_recipe(digits_config(**changes, **{"data.eval": numbers(200, 400)}))
    (before,) = trainer.evaluate()
    for _ in range(8):
        trainer.take_step()
    (after,) = trainer.evaluate()
    assert (before["excluded"], after["excluded"]) == (0, 0)
    assert before["failed"] / 200 == pytest.approx(1 - before["score"])
    assert before["failed"] > max(20, 4 * after["failed"])


@pytest.mark.long
def test_a_service_that_is_down_for_a_tenth_of_calls_changes_neither_learning_nor_the_score():
    def run(down):
        rng = random.Random(0)

        async def service(reply):
            if rng.random() < down:
                raise answered(503)
            return reply

        async def team(team, task):
            return await team.use(service, await guess(team, task))

        changes = {"team": team, "data.eval": numbers(200, 400), "optimizer.learning_rate": 1e-3}
        trainer = ja.Trainer.from_recipe(digits_config(**changes))
        start = trainer.evaluate()
        for _ in range(8):
            trainer.take_step()
        return *start, *trainer.evaluate()

    (start, end), (flaky_start, flaky_end) = run(0), run(0.1)
    assert end["score"] > start["score"] + 0.2
    assert flaky_start["score"] == pytest.approx(start["score"], abs=start["score_se"])
    assert flaky_end["score"] == pytest.approx(end["score"], abs=2 * end["score_se"])
