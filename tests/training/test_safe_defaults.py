"""With default settings, no run rewards failure, reports a false score or trains on nothing."""

import shutil

import pytest

import jaxagents as ja
from jaxagents.assembly.method import Method
from jaxagents.assembly.models import Model, find_model
from jaxagents.cli import main
from jaxagents.config.recipes import build_config
from jaxagents.config.unused import check_unused
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.logs.reader import LoggedRun
from tests.config.test_recipes import RECIPES
from tests.quick import lines
from tests.scripted import Scripted
from tests.training.test_training import doors_config


async def one_door(team, task, *, doors=("1", "2", "3")):
    reply = await team.ask("editor", task.question, " pick", choices=list(doors))
    if reply.text == "3":
        raise ja.ActionError("locked")
    return reply


def toll(episode, task, *, bonus=0.0):
    return bonus - int(episode.result.text)


def config(**overrides):
    return doors_config(team=one_door, reward=toll, steps=2, **{"eval.samples": 20}) | overrides


def sheet(path, *questions):
    path.parent.mkdir(exist_ok=True)
    path.write_text("question,answer\n" + "".join(f"{question},x\n" for question in questions))
    return str(path)


@pytest.mark.parametrize("reward", [toll, lambda episode, task: -1])
def test_failures_fall_under_a_reward_that_is_always_negative(reward, tmp_path):
    ja.train(config(steps=12, reward=reward), tmp_path)
    failed = [line["failed"] for line in lines(tmp_path / "metrics.jsonl")]
    assert sum(failed[-3:]) < sum(failed[:3]) / 4
    first, last = lines(tmp_path / "evals.jsonl")
    assert first["score"] < last["score"] <= -1


def test_unscored_episodes_have_no_reward(tmp_path):
    assert ja.train(doors_config(steps=0), tmp_path).run([ja.Task("q", "25")])[0].reward is None


def test_eval_leaves_out_training_questions_even_once_that_file_is_gone(tmp_path):
    training, test = (
        sheet(tmp_path / "a.csv", "where", "who"),
        sheet(tmp_path / "b.csv", "where", "what"),
    )
    trained = ja.train(config(**{"data.train": training, "data.eval": test}), tmp_path / "run")
    (tmp_path / "a.csv").unlink()
    for line in (lines(tmp_path / "run/evals.jsonl")[-1], *trained.evaluate()):
        assert (line["n"], line["left_out"]) == (1, 1)
    (tmp_path / "run/questions.json").unlink()
    assert trained.evaluate()[0]["left_out"] == 1
    (tmp_path / "run/backup/questions.json.bak").unlink()
    assert trained.evaluate()[0]["left_out"] is None


def test_other_settings_rescore_step_0(tmp_path):
    still = config(**{"optimizer.learning_rate": 0, "team_options.doors": ["1", "2"]})
    ja.train(still, tmp_path)
    ja.train(still | {"steps": 3, "eval.reward_options.bonus": 0.5}, tmp_path)
    first, again, _, last = lines(tmp_path / "evals.jsonl")
    assert (again["step"], last["step"], last["gain"]) == (0, 3, 0)
    assert again["score"] == last["score"] == pytest.approx(first["score"] + 0.5)
    ja.train(still | {"steps": 3, "rollout.tool_timeout": 1}, tmp_path)
    assert [line["step"] for line in lines(tmp_path / "evals.jsonl")].count(0) == 3


def test_a_finished_run_scores_a_new_or_rewritten_set(tmp_path):
    run, dev = tmp_path / "run", sheet(tmp_path / "dev.csv", "what")
    ja.train(config(**{"data.eval": dev}), run)
    for questions in (("who", "is"), ("who", "is", "the")):
        ja.train(config(**{"data.eval": sheet(tmp_path / "test.csv", *questions)}), run)
        last = lines(run / "evals.jsonl")[-1]
        assert (last["dataset"][-8:], last["n"], "gain" in last) == (
            "test.csv",
            len(questions),
            True,
        )
        assert list(LoggedRun(run).evaluation(last=True).values()) == [last["score"]]


def test_the_first_set_picks_the_best_and_evaluations_crowd_out_no_checkpoint(tmp_path):
    now = [0]

    def peaks(episode, task):
        return {"what": 1 * (now[0] == 3), "who": 9 * (now[0] == 7)}.get(task.question, 0)

    sets = [sheet(tmp_path / "dev.csv", "what"), sheet(tmp_path / "test.csv", "who")]
    settings = {"data.eval": sets, "checkpoint.every": 10, "eval.every": 2, "eval.samples": 1}
    own = doors_config(reward=peaks, steps=30, **settings)
    ja.train(own, tmp_path / "run", on_step=lambda metrics: now.__setitem__(0, metrics["step"]))
    assert RunFolder(tmp_path / "run").checkpoints.steps() == [0, 4, 20, 30]


def test_training_never_searches_held_out_paragraphs(tmp_path):
    async def searching(team, task):
        return await team.ask("editor", await team.search("what"), choices=["1", "2"])

    held_out = [ja.Task("what", passages=(ja.Passage("", "what"),))]
    with pytest.raises(ja.UserError, match=r"Set data\.corpus"):
        ja.train(config(team=searching, **{"data.eval": held_out}), tmp_path)


async def long_winded(team, task):
    return await team.ask("editor", "what " * 70)


async def always_locked(team, task):
    await team.ask("editor", task.question)
    raise ja.ActionError("locked")


@pytest.mark.parametrize(
    ("changes", "cause", "steps"),
    [
        ({"team": long_winded}, r"has 7\d tokens.*role\.max_prompt_tokens", 0),
        ({"team": always_locked}, "every episode fails.*locked", 2),
        ({"credit.rule": lambda batch: dict.fromkeys(batch.calls, 1e38)}, "not finite", 2),
        ({"branching.group": 1}, r"branching\.group is 1", 0),
        ({"branching.roles": ["critic"]}, "no group has two members", 9),
        ({"roles.editr.weights": "frozen"}, "'editr'.*Did you mean 'editor'", 0),
        ({"roles.editor.url": "http://localhost"}, r"roles\.editor\.weights=endpoint", 0),
        ({"role.model": "gpt"}, r"role\.weights=endpoint", 0),
        ({"warm_start.source": "shown.py:some"}, r"warm_start\.steps is 0", 0),
        ({"teacher.source": "start"}, "nothing uses it", 0),
        ({"teacher.recipe": "mhgpo:demo"}, "nothing uses it", 0),
        ({"loss.anchor": "teacher", "loss.kl": 0}, "nothing is anchored", 0),
        ({"reward": lambda e, t: ja.Reward(0, local={"editr": {"x": 1}})}, "mean 'editor'", 0),
        ({"roles.editor.weights": "frozen"}, r"only \['editor'\], and none of them is trained", 9),
        ({"credit.rule": "none"}, "credit to no call", 9),
        ({"credit.rule": "local", "team_options.doors": ["1", "2"]}, r"no Reward\.local", 9),
        ({"lora.alpha": 4}, r"lora\.rank is 0", 0),
        ({"credit.rule": "joint", "roles.editor.credit": "outcome"}, "rules of their own", 0),
    ],
)
def test_a_run_that_cannot_do_as_it_was_told_stops_early(changes, cause, steps, tmp_path):
    with pytest.raises(ja.UserError, match=cause):
        ja.train(config(steps=50, **changes), tmp_path)
    log = tmp_path / "metrics.jsonl"
    assert (len(lines(log)) if log.exists() else 0) == steps


def test_thoughts_that_never_end_stop_the_run(checkpoint, chat, tmp_path):
    class Endless(Scripted):
        def complete(self, request):
            done = super().complete(request)
            done.cut = True
            return done

    async def thinking(team, task):
        return {"answer": (await team.ask("editor", task.question, prefix="<think>")).text}

    own = config(
        team=thinking, reward=lambda episode, task: 0, steps=9, **{"model.name": checkpoint}
    )
    with pytest.raises(ja.UserError, match=r"comes back empty.*role\.max_tokens"):
        ja.train(own, tmp_path, engine=Endless(chat.vocabulary, lambda prompt, rng: "hm"))


def test_a_control_that_has_fallen_silent_runs_to_its_end(tmp_path):
    async def silent(team, task):
        await team.ask("editor", task.question, choices=["1", "2"])
        return ""

    own = config(team=silent, reward=lambda episode, task: 0, steps=5)
    with pytest.raises(ja.UserError, match="comes back empty"):
        ja.train(own, tmp_path / "run")
    assert ja.train(own | {"credit.shuffle": True}, tmp_path / "control").step == 5


def test_a_rare_role_and_a_harmless_setting_are_no_error(tmp_path, capsys):
    async def seldom(team, task):
        if task.question == "never":
            await team.ask("editors", "x")
        return await one_door(team, task)

    own = config(team=seldom, **{"roles.editors.kl": 0.1, "branching.probabilities": [1.0]})
    assert ja.train(own, tmp_path).step == 2
    assert capsys.readouterr().err.count("branching.probabilities has no effect") == 1


async def by_subject(team, task):
    await team.ask(f"solver_{task.question[0]}", task.question, choices=["1", "2"])
    return ""


def test_runs_that_can_learn_are_not_stopped(tmp_path):
    def by_call(episode, task):
        return ja.Reward(0, local={call: {"x": int(call.reply.text)} for call in episode.calls})

    local = config(team=by_subject, reward=by_call, steps=4, **{"roles.solver_b.kl": 0.1})
    assert ja.train(local, tmp_path / "local").step == 4
    one_long = {"data.train": [ja.Task("who " * 70), ja.Task("where")], "rollout.tasks": 1}
    for seed in range(4):
        trainer = ja.Trainer.from_recipe(config(**one_long, steps=9, seed=seed))
        assert trainer.take_step().metrics["step"] == 1


def reads_of(config):
    return Method(config).reads


def test_overrides_may_complete_a_recipe_or_turn_its_teacher_off(capsys):
    for own, overrides in (
        ({"roles.editor.weights": "adapter"}, {"lora.rank": 2}),
        ({"credit.rule": "teacher", "teacher.source": "start"}, {"credit.rule": "outcome"}),
    ):
        check_unused(build_config(own, overrides), own, reads_of)
    assert capsys.readouterr().err == ""
    shipped = {"warm_start.source": build_config("mhgpo:demo").warm_start.source}
    with pytest.raises(ja.UserError, match=r"warm_start\.steps is 0"):
        check_unused(build_config("mhgpo:small", shipped), "mhgpo:small", reads_of)


def test_shipped_recipes_and_their_switches_raise_and_say_nothing(capsys):
    for recipe in RECIPES:
        # A role can have weights of its own only as an adapter, so these join the policy.
        roles = build_config(recipe).roles
        joined = {
            f"roles.{r}.weights": "policy" for r in roles if roles[r].get("weights") == "adapter"
        }
        for switch in ({}, {"warm_start.steps": 0}, {"lora.rank": 0} | joined):
            check_unused(build_config(recipe, switch), recipe, reads_of)
    own = config(**{"warm_start": {"source": "shown.py:some", "steps": 5}})
    check_unused(build_config(own, {"warm_start.steps": 0}), own, reads_of)
    assert capsys.readouterr().err == ""


def test_a_step_with_nothing_to_train_has_the_same_metrics(tmp_path):
    def late(episode, task):
        return toll(episode, task) * bool(done)

    done, own = (
        [],
        config(reward=late, **{"loss.drop_flat": True, "team_options.doors": ["1", "2"]}),
    )
    ja.train(own, tmp_path, on_step=done.append)
    empty, full = lines(tmp_path / "metrics.jsonl")
    assert (empty["empty_batch"], full["empty_batch"], empty["log_prob_gap/max"]) == (1, 0, None)
    assert empty.keys() == full.keys()


@pytest.mark.parametrize(
    ("settings", "cap"),
    [
        ({}, 0),
        ({"model.dtype": "bfloat16"}, 2),
        ({"model.dtype": "bfloat16", "loss.importance_cap": 0}, 0),
    ],
)
def test_importance_weights_are_on_in_bfloat16(settings, cap):
    model = Model(find_model("tiny"), build_config(config(**settings)))
    assert model.pass_settings(9).loss.importance_cap == cap


def test_eval_refuses_a_model_that_it_would_not_score(finished_run, capsys):
    assert main(["eval", str(finished_run), "--config.model.name=another"]) == 1
    assert main(["eval", str(finished_run), "--config.roles.answerer.model=tiny"]) == 1
    first, second = capsys.readouterr().err.splitlines()
    assert "model.name='tiny-matching', so that cannot be changed" in first
    assert "roles.answerer.model" in second


def test_no_command_overwrites_its_input(finished_run, tmp_path, capsys):
    data, run = sheet(tmp_path / "x.csv", "who"), shutil.copytree(finished_run, tmp_path / "run")
    for target in (data, run / "metrics.jsonl", run / "evals/000004.jsonl"):
        assert main(["eval", str(run), "--data", data, "--items", str(target)]) == 1
    assert main(["report", str(run), "--out", str(run / "config.json")]) == 1
    assert capsys.readouterr().err.count("would overwrite") == 4


def test_an_escape_in_an_error_reaches_the_terminal_as_text(tmp_path, capsys):
    async def echo(team, task):
        if (reply := await one_door(team, task, doors=("1", "2"))).text == "2":
            raise ja.ActionError("\x1b]0;owned\x07\x9b")
        return reply

    ja.train(config(team=echo, steps=1), tmp_path)
    assert r"\x1b]0;owned\x07\x9b" in capsys.readouterr().err


def test_an_escape_in_a_traceback_is_shown_as_text(finished_run, tmp_path, capsys):
    (tmp_path / "x.py").write_text(
        "async def team(team, task, **_): raise Exception(task.question)"
    )
    assert main(["ask", str(finished_run), "\x1b[2J", f"--config.team={tmp_path}/x.py:team"]) == 1
    assert capsys.readouterr().err.endswith("Exception: \\x1b[2J\n")
