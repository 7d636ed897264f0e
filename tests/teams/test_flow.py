import json
import re
from functools import partial

import numpy as np
import pytest

from jaxagents import Batch, Fork, Task, UserError
from jaxagents.config.roles import Role
from jaxagents.credit.groups import outcome
from jaxagents.credit.table import loss_table
from jaxagents.data.reading import read_tasks
from jaxagents.demo.worlds import errands, world_tasks
from jaxagents.teams.answers import answer_reward
from jaxagents.teams.flow import flow_reward, flow_team
from jaxagents.teams.flow.prompts import Plan, parse_plan
from jaxagents.teams.warm_starts import using_tools
from jaxagents.text.prompts import as_messages
from jaxagents.tools.function_calling import Tool
from jaxagents.tools.shipped import python
from jaxagents.types.tree import Episode, Reward, Tree
from tests.scripted import call, roll


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


PLANS = [
    "I have no idea.",
    "Sub-goal: guess\nTool: oracle",
    "Context: none\nSub-goal: sloppy\nTool: add",
    "**Context:** 2 and 3\n**Sub-Goal:** sum them\n**Tool:** `add`",
]


def script(prompt, rng):
    if "Plan the one next step" in prompt:
        return PLANS[prompt.count("\nStep ")]
    if "Reply with only the tool's" in prompt:
        return '{"a": 2}' if "sloppy" in prompt else '{"a": 2, "b": 3}'
    return prompt.rpartition("Result: ")[2][0] if "final answer" in prompt else "It needs a sum."


def run_flow(chat, count):
    async def team(team, task):
        return await flow_team(team, task, turns=4)

    async def reward(episode, task, team):
        return await flow_reward(episode, task, team, metric="em")

    frozen = Role(weights="frozen", max_prompt_tokens=2000)
    settings = {"roles": {"planner": Role(max_prompt_tokens=2000)}, "default_role": frozen}
    settings |= {"tools": {"add": Tool(add, {})}, "tasks": [Task("2 + 3?", "5")]}
    return roll(chat, team, Fork(count, "planner"), script=script, reward=reward, **settings)[0][0]


def test_mistakes_use_up_a_turn_and_only_the_planner_trains(chat):
    tree = run_flow(chat, 64)
    # The stand-in sampler makes the verifier's choice at random.
    assert {len(episode.result.memory) for episode in tree.episodes} == {1, 2, 3, 4}
    longest = max(tree.episodes, key=lambda episode: len(episode.calls))
    assert [record.result for record in longest.result.memory] == [
        "Error: the plan failed, as it has no sub-goal.",
        "Error: the plan failed, as it names no known tool.",
        "Error: b: Field required",
        "5",
    ]
    assert (longest.reward.outcome, longest.reward.parts["valid_plans"]) == (1, 0.5)
    assert {c.role for c in tree.calls if c.trained} == {"planner"}
    assert sum(c.role == "analyst" for c in tree.calls) == 1
    executor = chat.vocabulary.decode(longest.calls_of("executor")[-1].prompt)
    assert "2 and 3" in executor
    assert "sloppy" not in executor


def test_the_last_plan_in_a_reply_counts():
    text = "Tool: a might do.\n- Context: x\ny\n- Sub-goal: g\n- Tool: b.\nThat is all."
    assert parse_plan(text) == Plan("b", "g", "x\ny")


@pytest.mark.parametrize("line", ['search("Ada")', "`search`, as it has facts", "**search**"])
def test_a_tool_may_be_written_as_a_call_or_with_a_reason(line):
    assert parse_plan(f"Sub-goal: g\nTool: {line}").tool == "search"


@pytest.mark.parametrize(
    ("per", "average", "expected", "weights"),
    [
        ("episode", "episode", [0.7071, -0.7071], [1 / 2, 1 / 6]),
        ("call", "token", [1.5, -0.5], [1 / 4, 1 / 4]),
    ],
)
def test_flow_grpo_by_the_paper_and_by_its_code(per, average, expected, weights):
    episodes = [
        Episode(calls=[call("planner") for _ in range(turns)], reward=Reward(reward))
        for reward, turns in ((1, 1), (0, 3))
    ]
    trees = [Tree(Task("q"), episodes)]
    credits = outcome(Batch(trees), per=per)
    table = loss_table(
        trees, credits, average=average, kl={"planner": 0}, entropy=0, drop_flat=False
    )
    assert [t.advantage for t in table] == pytest.approx(np.repeat(expected, [1, 3]), abs=1e-4)
    assert [t.policy_weight for t in table] == pytest.approx(np.repeat(weights, [1, 3]))


def test_held_out_errands_are_new_and_need_the_tools_that_they_name():
    train, test = (world_tasks(f"errands/{split}") for split in ("train", "test"))
    assert not {task.question for task in train} & {task.question for task in test}
    assert {len(task.gold["tools"]) for task in test} == {1, 2, 3}
    for task in test:
        found = task.question.split()[-2]
        for name in task.gold["tools"]:
            assert name not in task.question
            found = errands.TOOLS[name](task.without_gold(), found)
        assert (found,) == task.answers


FORMAT = " When ready, output the final answer enclosed in <answer> and </answer> tags."
INVENTED = {
    "2wiki": (
        {"query": "Who founded Zed?" + FORMAT, "answer": ["Ann Lee", "A. Lee"]},
        "a. lee",
        "Bo",
    ),
    "hotpotqa": ({"query": "Is Zed a town?", "answer": "yes"}, "Yes", "no"),
    "musique": ({"query": "Where was Zed's founder born?", "answer": ["Oslo"]}, "Oslo", "Rome"),
    "gaia": ({"query": "How many?", "answer": "17", "Level": 1, "file_name": ""}, "17", "71"),
    "aime24": ({"query": "Find n.", "answer": 204}, "so \\boxed{204}", "\\boxed{24}"),
    "amc23": ({"query": "Find x.", "answer": -1}, "$-\\frac{2}{2}$", "1"),
    "gpqa": (
        {"query": "Which?", "choices": ["Xe", "Ne", "Ar", "He"], "answer": "Ne", "answer_idx": 1},
        "B",
        "A",
    ),
}


def score(text, task):
    return answer_reward(Episode(text), task, metric="em").outcome


@pytest.mark.parametrize("name", INVENTED)
def test_a_benchmark_in_agentflows_layout_loads_and_scores(name, tmp_path):
    row, right, wrong = INVENTED[name]
    (tmp_path / "data.json").write_text(json.dumps([{"pid": "0", **row}], indent=4))
    (task,) = read_tasks(tmp_path / "data.json")
    assert (score(right, task), score(wrong, task)) == (1, 0)


@pytest.mark.parametrize(
    "name", ["bamboogle/test.json", "gameof24/test.json", "medqa/test.json.gz"]
)
def test_a_real_benchmark_of_agentflows_scores_its_own_answers(name, real_data):
    tasks = read_tasks(real_data / name)
    assert {score(task.answers[0], task) for task in tasks} == {1}
    assert {score("I do not know", task) for task in tasks} == {0}


def test_sums_have_the_answers_that_their_words_ask_for_and_no_split_shares_one():
    splits = [world_tasks(f"sums/{split}") for split in ("train", "tune", "test")]
    assert len({task.question for tasks in splits for task in tasks}) == 800
    signs = {"plus": "+", "move in": "+", "minus": "-", "sold": "-", "times": "*", "each": "*"}
    for task in splits[2]:
        (sign,) = (sign for word, sign in signs.items() if word in task.question)
        assert task.answers == (str(eval(sign.join(re.findall(r"\d+", task.question)))),)


def prompt_text(shown):
    ((_, parts),) = as_messages(shown.prompt)
    return "".join(getattr(part, "text", part) for part in parts)


def test_the_warm_start_teaches_the_teams_own_prompts_and_replies_that_solve_a_sum(
    chat, bubblewrap
):
    task = world_tasks("sums/train")[2]
    executor, generator = using_tools(np.random.default_rng(0), task, result_tokens=None)
    goal = executor.prompt[-2]

    def taught(prompt, rng):
        for shown in (executor, generator):
            if prompt_text(shown) in prompt and prompt.endswith(shown.prefix):
                return shown.reply
        return goal if prompt.endswith("find out") else f"to find {goal}"

    team = partial(flow_team, prompts="guided", turns=1)
    settings = {"tools": {"python": Tool(python, {})}, "default_role": Role(max_prompt_tokens=2000)}
    (tree,), _ = roll(chat, team, script=taught, tasks=[task], **settings)
    solution = tree.episodes[0].result
    assert (solution.memory[0].result.strip(), str(solution)) == task.answers * 2


def test_the_warm_start_shows_the_generator_a_supporting_paragraph_and_needs_one():
    task, rng = world_tasks("train")[0], np.random.default_rng(0)
    (shown,) = using_tools(rng, task, result_tokens=None)
    assert (shown.role, shown.reply) == ("generator", f'{task.answers[0]}"')
    assert str(task.evidence[0]) in prompt_text(shown)
    with pytest.raises(UserError, match="task 7 has neither"):
        using_tools(rng, Task("Who?", "Ada", "7"), result_tokens=None)
