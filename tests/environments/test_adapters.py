"""For the same replies, each adapter gives the rewards that its package's own loop does."""

import json
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import jaxagents as ja
from jaxagents import Fork, Plan, Task, UserError, environments
from jaxagents.assembly.setup import Setup
from jaxagents.config.recipes import build_config
from jaxagents.environments.scoring import reported_reward
from jaxagents.teams.answers import answer_reward
from tests.quick import command, lines
from tests.scripted import roll

EXAMPLES = Path(__file__).parents[2] / "examples/environments"

GEM_IS_MISSING = "GEM installs only on Python 3.11 and earlier"


def episodes_of(trees):
    return [(tree.task, episode) for tree in trees for episode in tree.episodes]


@pytest.mark.parametrize(
    ("name", "move"),
    [
        ("game:GuessTheNumber-v0-easy", lambda rng: rng.randint(1, 10)),
        ("game:Game2048-v0-easy", lambda rng: rng.choice(["up", "down", "left", "right"])),
    ],
)
def test_a_gem_game_pays_as_it_does_alone_even_across_a_fork(play, name, move):
    gem = pytest.importorskip("gem", reason=GEM_IS_MISSING)
    rule = {"branching.rule": lambda branching: [Plan((Fork(3, "player", 2),))]}
    trees = play(environments.gem(name, turns=8), lambda _, rng: f"\\boxed{{{move(rng)}}}", **rule)
    for task, episode in episodes_of(trees):
        env = gem.make(name)
        env.reset(seed=task.info["seed"])
        steps = [env.step(call.reply.text) for call in episode.calls]
        assert [use.result.text.split("\n")[0] for use in episode.tools[1:]] == [
            (step[0] or step[4]["suffix"]).split("\n")[0] for step in steps
        ]
        rewards = [step[1] for step in steps]
        assert [episode.reward.local_to(call)["step"] for call in episode.calls] == rewards
        assert episode.reward.outcome == pytest.approx(sum(rewards))
    assert len(episodes_of(trees)) > 4


def test_a_textarena_game_pays_each_side_as_it_does_alone(play):
    import textarena

    def script(prompt, rng):
        return rng.choice(re.findall(r"\[\d\]", prompt.rpartition("Available Moves")[2]))

    outcomes = set()
    for task, episode in episodes_of(play(environments.textarena("TicTacToe-v0", 2), script)):
        env = textarena.make("TicTacToe-v0")
        env.reset(num_players=2, seed=task.info["seed"])
        for call in episode.calls:
            assert call.role == f"player{env.get_observation()[0]}"
            env.step(call.reply.text)
        assert list(episode.reward.outcomes.values()) == list(env.close()[0].values())
        outcomes.add(episode.reward.outcome_of("player0"))
    assert outcomes >= {1, -1}


class Coin:
    """This has Gym's older form, with four results from a step."""

    def reset(self, seed):
        random.seed(seed)
        return {"flips": 0}

    def step(self, action):
        return "again", action == random.choice("HT"), False, {}


def test_anything_with_reset_and_step_plays_until_its_turns_run_out(play):
    trees = play(environments.gym(f"{__name__}:Coin", turns=9), lambda *_: "H")
    for task, episode in episodes_of(trees):
        rng = random.Random(task.info["seed"])
        assert episode.reward.outcome == sum(rng.choice("HT") == "H" for _ in range(9))


@pytest.mark.long
def test_an_openenv_server_pays_as_its_own_client_sees(play, echo_port):
    from openenv import GenericEnvClient

    url = f"http://127.0.0.1:{echo_port}"
    trees = play(environments.openenv(url, turns=2), lambda _, rng: "x" * rng.randint(1, 30), 2)
    for _, episode in episodes_of(trees):
        with GenericEnvClient(base_url=url).sync() as client:
            rewards = [client.step({"message": call.reply.text}).reward for call in episode.calls]
        assert episode.reward.outcome == pytest.approx(sum(rewards))
        assert len(rewards) == 2


@pytest.mark.parametrize("name", ["leg_counting", "spell_backward", "countdown"])
def test_reasoning_gym_scores_as_its_own_evaluation_does(play, name):
    import reasoning_gym
    from reasoning_gym.utils import extract_answer

    dataset = reasoning_gym.create_dataset(name, seed=2_000_000_000, size=4)
    gold = {entry["question"]: entry for entry in dataset}

    def script(prompt, rng):
        right = next(entry["answer"] for question, entry in gold.items() if question in prompt)
        return rng.choice([f"<answer>{right}</answer>", f"<answer>{right} or so</answer>", right])

    scores = set()
    for task, episode in episodes_of(play(environments.reasoning_gym(name), script)):
        expected = dataset.score_answer(extract_answer(episode.result.text), gold[task.question])
        assert episode.reward.outcome == expected
        scores.add(expected)
    assert max(scores) > 0.99 > min(scores)


def test_splits_share_no_task():
    setup = Setup(build_config(environments.reasoning_gym("leg_counting", size=300)))
    (train,), (test,) = setup.training, setup.held_out
    assert (len(train.tasks), len(test.tasks)) == (300, 200)
    assert sum(task in setup.training_questions for task in test.tasks) < 5


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (environments.reasoning_gym("leg_countin"), "Did you mean 'leg_counting'"),
        (environments.reasoning_gym("leg_counting", arguments={"legs": 1}), "refused the arg"),
        (environments.gem("game:Nothing"), "Cannot make the environment game:Nothing"),
        (environments.gem("game:Nothing", turn=2), "team_options.turns"),
        (environments.gem("x") | {"data.eval": "team:dev"}, "Unknown split"),
        (environments.verifiers({}, "no-python"), "was not found"),
        ({"team": "jaxagents.teams.search:search_team", "data.eval": "team:test"}, "brings its"),
    ],
)
def test_a_bad_recipe_is_refused(play, recipe, message):
    if "game:Nothing" in message:
        pytest.importorskip("gem", reason=GEM_IS_MISSING)
    with pytest.raises(UserError, match=message):
        play(recipe, lambda *_: "x")


class Grader:
    def __init__(self, task):
        self.answers = task.answers

    def score(self, text):
        return float(text in self.answers)


async def graded(team, task):
    reply = await team.ask("solver", task.question, choices=["gold", "lead"])
    team.reward(await team.env(Grader, team.sealed_task).score(reply.text))
    return reply


def test_an_environment_gets_its_gold_and_a_prompt_cannot(chat):
    (tree,), _ = roll(chat, graded, Fork(24), reward=reported_reward)
    paid = {(episode.result.text, episode.reward.outcome) for episode in tree.episodes}
    assert paid == {("gold", 1), ("lead", 0)}
    with pytest.raises(UserError, match="would ignore"):
        roll(chat, graded, reward=answer_reward)

    async def careless(team, task):
        assert "gold" not in f"{team.sealed_task} {vars(team.sealed_task)} {task.answers}"
        await team.ask("solver", team.sealed_task)

    with pytest.raises(UserError, match="cannot hold a SealedTask"):
        roll(chat, careless, tasks=[Task("q", "gold")])


def small(checkpoint):
    sizes = {"model.name": checkpoint, "steps": 1, "rollout.tasks": 2, "branching.group": 2}
    sizes |= {"data.eval_limit": 2, "role.max_tokens": 4, "role.max_prompt_tokens": 1900}
    sizes |= {"sampler.decode_rows": [8], "sampler.prefill_tokens": [256], "mesh.fsdp": 1}
    return [f"--config.{key}={value}" for key, value in sizes.items()]


@pytest.mark.long
@pytest.mark.parametrize("example", ["guess_the_number", "sums"])
def test_an_example_trains_and_evaluates_from_the_command_line(example, checkpoint, tmp_path):
    train = command("train", EXAMPLES / f"{example}.py", "--workdir", tmp_path / "run")
    subprocess.run([*train, *small(checkpoint)], check=True)
    (metrics,) = lines(tmp_path / "run/metrics.jsonl")
    assert (metrics["episodes"], metrics["failed"], metrics["excluded"]) == (4, 0, 0)
    assert ja.load(tmp_path / "run").evaluate()[0]["step"] == 1

    # A copy whose options were changed could make its team run other code.
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    stored = json.loads((copy / "config.json").read_text())
    stored["config"]["team_options"]["name"] = "other:code"
    (copy / "config.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="--trust"):
        ja.load(copy).evaluate()
