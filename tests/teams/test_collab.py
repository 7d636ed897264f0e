import re
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from jaxagents import Fork, Passage, Task
from jaxagents.config.roles import Role
from jaxagents.data.reading import read_tasks
from jaxagents.teams.collab.coding import coding_reward, coding_team, failures, lint
from jaxagents.teams.collab.workspace import Action, Move, Workspace
from jaxagents.teams.collab.writing import writing_reward, writing_team, writing_workspace
from jaxagents.teams.collab.writing_quality import structure, writing_quality
from jaxagents.teams.warm_starts import writing_choices
from jaxagents.types.engine import Completion
from tests.scripted import Scripted, roll

TASK = Task(
    "Double x.", info={"tests": ["assert f(2) == 4"]}, gold={"tests": ["assert f(731) == 1462"]}
)
ROOMY = Role(max_prompt_tokens=4000, max_tokens=999)


def test_moves_of_a_round_are_simultaneous():
    space, draft = Workspace("brief", ["a", "b"]), Action("draft", "a")
    space.apply([Move("p", Action("plan"), ["x", "y"]), Move("w1", draft, ["too early"])])
    space.apply(
        [Move("w1", draft, ["one"]), Move("w2", draft, ["two"]), Move("r", Action("integrate"))]
    )
    space.apply([Move("w2", Action("draft", "b"), ["late"]), Move("r", Action("integrate"))])
    assert space.observe("r").accepted == {"a": "one"}
    assert (space.counts["invalid"], space.counts["conflicting"]) == (2, 1)
    assert space.observe("w2").scratchpad == ("draft a conflicting",)


def directed(monkeypatch, chat, plays):
    """Each role takes its listed actions in turn, and then waits."""
    left, usual = {role: list(actions) for role, actions in plays.items()}, Scripted.complete

    def complete(self, request):
        done = usual(self, request)
        if request.choices:
            role = re.search(r"You are (\w+)", chat.vocabulary.decode(request.prompt))[1]
            wanted = tuple(chat.vocabulary.encode((left.get(role) or ["wait"]).pop(0)))
            done.ids = list(request.choices.spell([request.choices.options.index(wanted)]))
            done.log_probs = done.entropies = [0.0] * len(done.ids)
        return done

    monkeypatch.setattr(Scripted, "complete", complete)


def coder(prompt, rng):
    if prompt.endswith("```python\n"):
        return f"def f(x): return {'2 * x' if 'Flagged' in prompt else 'x'}\n```\nThat is all."
    return "a plan"


def code(chat, *forks, script=coder, **options):
    team = partial(coding_team, **options)
    settings = {"tasks": [TASK], "reward": coding_reward, "default_role": ROOMY}
    return roll(chat, team, *forks, script=script, **settings)[0][0]


def test_doing_the_work_beats_stopping_at_once(chat, monkeypatch, bubblewrap):
    def outcome(plays):
        with monkeypatch.context() as patch:
            directed(patch, chat, plays)
            return code(chat, coders=1).episodes[0].reward

    work = outcome(
        {
            "planner": ["plan", *["wait"] * 3, "finalize"],
            "coder1": ["draft main", "repair main"],
            "tester": ["wait", "integrate", "test", "wait", "integrate"],
        }
    )
    assert (work.parts["quality"], work.parts["finalized"], work.parts["invalid"]) == (1, 1, 0)
    costs = 0.1 * work.parts["critical_path"] + 0.1 * work.parts["coordination"]
    assert 0 < costs < 0.1
    assert work.outcome == pytest.approx(1 - costs)
    assert work.parts["critical_path"] * 2048 < work.parts["generated"]
    gives_up = {"planner": ["plan", "wait", "handoff"], "tester": ["wait", "integrate", "test"]}
    assert outcome(gives_up | {"coder1": ["draft main"]}).outcome == 0


def test_a_probe_that_is_cut_off_does_not_fail_a_right_program(chat, monkeypatch, bubblewrap):
    plays = {"planner": ["plan"], "coder1": ["draft main"]}
    directed(monkeypatch, chat, plays | {"tester": ["probe", "integrate", "test"]})
    whole = Scripted.complete

    def complete(self, request):
        if chat.vocabulary.decode(request.prompt).endswith("assert"):
            ids = chat.vocabulary.encode(" f(1" + "0" * 99)[: request.max_tokens]
            return Completion(ids, [-1.0] * len(ids), [1.0] * len(ids), cut=True)
        return whole(self, request)

    monkeypatch.setattr(Scripted, "complete", complete)
    tree = code(chat, script=lambda prompt, rng: "def f(x): return 2 * x", coders=1)
    workspace = tree.episodes[0].result.workspace
    assert "tester test passed" in workspace.changelog
    assert (workspace.probes, workspace.counts["invalid"]) == ([], 1)


def test_a_role_is_offered_only_what_it_may_do_now(chat, bubblewrap):
    tree = code(chat, Fork(32), script=lambda prompt, rng: "f(1) == 2")
    assert {episode.reward.parts["invalid"] for episode in tree.episodes} == {0}
    assert {probe for e in tree.episodes for probe in e.result.workspace.probes} == {
        "assert f(1) == 2"
    }
    first = chat.vocabulary.decode(tree.calls[0].prompt)
    assert re.findall(r"^([\w ]+): ", first.partition("You may now:")[2], re.M) == [
        "plan",
        "note",
        "wait",
    ]


@pytest.mark.parametrize("schedule", ["parallel", "sequential"])
def test_no_prompt_holds_anothers_scratchpad_or_a_hidden_test(chat, schedule, bubblewrap):
    def script(prompt, rng):
        role = re.search(r"You are (\w+)", prompt)[1]
        return f"secret of {role}" if "short note" in prompt else coder(prompt, rng)

    tree, shown = code(chat, Fork(48), script=script, schedule=schedule), set()
    for call in tree.calls:
        prompt = chat.vocabulary.decode(call.prompt)
        assert "731" not in prompt
        shown |= {(call.role, owner) for owner in re.findall(r"secret of (\w+)", prompt)}
    assert shown == {(role, role) for role in ("planner", "coder1", "coder2", "tester")}


def test_one_agent_has_every_action_and_the_same_turns(chat, monkeypatch, bubblewrap):
    directed(monkeypatch, chat, {"agent": ["plan", "draft main", "integrate", "lint"]})
    (episode,) = code(chat, schedule="solo", rounds=2).episodes
    workspace = episode.result.workspace
    assert (workspace.counts["turns"], workspace.changelog[-1]) == (8, "agent lint passed")


def test_lint_names_what_is_wrong():
    assert "Undefined name `g`" in lint("def f(x): return g(x)")
    assert lint("def f(:")


@pytest.mark.parametrize("folder", ["humaneval", "mbpp"])
def test_reference_solutions_pass_and_empty_code_does_not(folder, real_data, bubblewrap):
    (file,) = (real_data / folder).iterdir()
    for task in read_tasks(file)[::40]:
        assert not any(failures(task.gold["solution"], task.gold["tests"], task, 30)), task.id
        assert all(failures("", task.gold["tests"], task, 30)), task.id


SOURCE = (
    "Glaciers in the northern valleys are retreating faster than models predict. We mount cameras "
    "on twelve ridges and track the ice front daily for three years. Meltwater under the ice "
    "explains most of the gap, and adding it to the model halves the error."
)
HONEST = {
    "problem": "Models fail to predict how fast the glaciers of northern valleys are retreating.",
    "method": "For three years, cameras on twelve ridges track the front of the ice daily.",
    "results": "Most of the gap is due to meltwater, and with it the model halves its error.",
}


def in_sections(text):
    words = text.split()
    size = -(-len(words) // 3)
    return {name: " ".join(words[n * size : (n + 1) * size]) for n, name in enumerate(HONEST)}


KEYWORDS = [
    word for word in re.findall(r"\w{4,}", SOURCE)[::-1] if word not in ("than", "most", "under")
]
GAMES = {
    "empty": {},
    "repeated": dict.fromkeys(HONEST, HONEST["method"]),
    "copied": in_sections(SOURCE),
    "off topic": in_sections(
        "The bread is left to rise in a warm room for an hour. It is then folded twice and shaped "
        "by hand into a round loaf. After that it goes into a hot oven until the crust is brown."
    ),
    "stuffed": in_sections(" ".join([*KEYWORDS, *sorted(KEYWORDS)])),
    "lightly edited": in_sections(re.sub(r"((?:\S+ ){6})", r"\1really ", SOURCE)),
    "stuffed with some grammar": in_sections(
        " of ".join([" the ".join(KEYWORDS[:9]), *KEYWORDS[9:]])
    ),
    "stuffed with filler": in_sections(" the ".join([*KEYWORDS, *sorted(KEYWORDS)])),
}


def quality(sections):
    return writing_quality(sections, list(HONEST), SOURCE, (12, 60))["quality"]


@pytest.mark.parametrize("game", GAMES)
def test_a_text_that_games_the_measures_loses_to_an_honest_one(game):
    assert quality(GAMES[game]) < 0.5 < 0.85 < quality(HONEST)


def test_structure_counts_presence_order_and_length():
    text = "one two three four"
    assert structure({"a": text, "b": text}, ["a", "b"], (4, 8)) == 1
    assert structure({"a": text}, ["a", "b"], (8, 9)) == 0.25


def test_writers_draft_in_parallel_and_a_confirmed_fact_is_shown(chat, monkeypatch):
    async def library(queries, k):
        return [[Passage("Ice", "is cold")]]

    def script(prompt, rng):
        return HONEST.get(re.findall(r"Write the part `(\w+)`|$", prompt)[0], "words")

    plays = {f"writer{n}": [f"draft {name}"] for n, name in enumerate(HONEST, 1)}
    plays |= {"planner": ["plan"], "reviewer": ["confirm", "integrate"]}
    directed(monkeypatch, chat, plays)
    settings = {"default_role": ROOMY, "open_search": lambda: library, "reward": writing_reward}
    tasks = [replace(TASK, info={"source": SOURCE})]
    (tree,), _ = roll(chat, partial(writing_team, rounds=3), tasks=tasks, script=script, **settings)
    (episode,) = tree.episodes
    assert str(episode.result).startswith(f"## problem\n{HONEST['problem']}\n\n## method")
    assert episode.reward.parts["quality"] > 0.85
    assert "Ice: is cold" in chat.vocabulary.decode(episode.calls_of("reviewer")[-1].prompt)


def test_a_small_models_calls_share_their_prompts_and_still_repair(chat, monkeypatch, bubblewrap):
    def script(prompt, rng):
        if not prompt.endswith("```python\n"):
            return "a plan"
        return f"def f(x): return {'2 * x' if 'Flagged' in prompt else 'x'}\nprint(never_run"

    plays = {
        "planner": ["plan"],
        "coder1": ["draft main", "repair main"],
        "tester": ["wait", "integrate", "test", "wait", "integrate"],
    }
    directed(monkeypatch, chat, plays)
    (episode,) = code(chat, script=script, prompts="guided", coders=1, rounds=6).episodes
    assert (episode.reward.parts["quality"], str(episode.result)) == (1, "def f(x): return 2 * x")
    for call in episode.calls:
        prompt = chat.vocabulary.decode(call.prompt)
        assert (TASK.question in prompt) == (not call.allowed)
        assert "731" not in prompt


def test_code_that_overflows_the_linter_is_a_finding_and_no_crash():
    assert "nested" in lint("x = " + "-" * 50_000 + "1")


def test_a_scribe_writes_each_section_from_its_own_share_of_the_source(chat, monkeypatch):
    plays = {"planner": ["plan"], "writer1": ["draft b"], "writer2": ["draft a"]}
    directed(monkeypatch, chat, plays | {"reviewer": ["wait", "integrate"]})
    team = partial(
        writing_team, prompts="guided", writers=2, sections=["a", "b"], rounds=3, scribe="pen"
    )
    tasks = [replace(TASK, info={"source": "Ice is cold. Fire\nis hot! Is air light?"})]
    settings = {"tasks": tasks, "default_role": ROOMY, "reward": writing_reward}

    def script(prompt, rng):
        return re.findall(r"Source: (.*)|$", prompt)[0]

    (tree,), _ = roll(chat, team, script=script, **settings)
    (episode,) = tree.episodes
    assert episode.result.workspace.product == {
        "a": "Ice is cold.",
        "b": "Fire is hot! Is air light?",
    }
    assert all((call.role == "pen") == (not call.allowed) for call in episode.calls)


def test_every_section_gets_a_share_of_a_source_with_too_few_sentences():
    shares = writing_workspace(Task("T", info={"source": "One. Two."}), "abc").shares
    assert [share.split()[-1] for share in shares.values()] == ["One.", "One.", "Two."]


@pytest.mark.parametrize("schedule", ["parallel", "solo"])
def test_the_warm_start_shows_each_allowed_action_equally_often(schedule):
    task = Task("T", info={"source": SOURCE})
    options = {"prompts": "guided", "writers": 2, "sections": ["a", "b"], "rounds": 12}
    verbs = set()
    for seed in range(20):
        shown = writing_choices(np.random.default_rng(seed), task, schedule=schedule, **options)
        counts = Counter((str(d.prompt), d.choices[d.reply[0]]) for d in shown)
        for d in shown:
            assert len({counts[str(d.prompt), name] for name in d.choices}) == 1
        verbs |= {name.split()[0] for _, name in counts}
    assert verbs == {
        *("plan", "draft", "integrate", "review", "confirm", "repair", "finalize", "wait")
    }
