from pathlib import Path

import pytest

import jaxagents
from jaxagents.assembly.method import Method
from jaxagents.assembly.team import TeamSpec
from jaxagents.cli.studies.shipped import STUDIES
from jaxagents.config.functions import resolve
from jaxagents.config.overrides import parse_flags
from jaxagents.config.recipes import build_config

ONLY_DEMOS = ("diary", "survey")
NAMES = sorted(file.stem for file in (Path(__file__).parents[2] / "configs").glob("[!_]*.py"))
RECIPES = [
    name + size
    for name in NAMES
    for size in ([":demo"] if name in ONLY_DEMOS else ["", ":small", ":demo"])
] + ["mhgpo:multihop"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_names_functions_that_take_its_options(recipe, request):
    config = build_config(recipe)
    if "python" in config.tools:  # That tool checks for a sandbox.
        request.getfixturevalue("bubblewrap")
    TeamSpec(config).check_reward()
    assert Method(config).rollouts(1, [jaxagents.Task("q")])[0].plan.forks


def test_a_recipe_by_path_gets_its_size_and_overrides_win(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("def get_config(size='1'):\n    return {'steps': int(size), 'loss': {'kl': 1}}")
    assert build_config(path).steps == 1
    config = build_config(f"{path}:7", {"loss.kl": 2, "roles": {"judge": {"kl": 3}}})
    assert (config.steps, config.loss.kl, config.roles.judge.kl) == (7, 2.0, 3.0)
    with pytest.raises(AttributeError):
        config.stpes = 1


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("model.name", "1e5", "1e5"),
        ("optimizer.learning_rate", "1e-5", 1e-5),
        ("loss.drop_flat", "false", False),
        ("data.train", "a,b.json", "a,b.json"),
        ("data.train", "[a.json, b.json]", ["a.json", "b.json"]),
        ("data.weights", "3,1", (3, 1)),
        ("log.profile_steps", "3", [3]),
        ("branching.roles", "a,b", ["a", "b"]),
        ("team_options.prompts", "terse", "terse"),
        ("role.template_args.enable_thinking", "False", False),
        ("team_options.sections", "[problem,results]", ["problem", "results"]),
        ("team_options.mark", "'[INST]'", "[INST]"),
    ],
)
def test_command_line_values(key, text, value):
    assert parse_flags({key: text}) == {key: value}


def test_a_team_file_that_trains_when_imported_is_told_to_guard_it(tmp_path):
    (tmp_path / "script.py").write_text("import jaxagents\njaxagents.train({}, 'unused')")
    with pytest.raises(jaxagents.UserError, match="__main__"):
        resolve("team", f"{tmp_path}/script.py:team")


@pytest.mark.parametrize("study", STUDIES)
def test_every_arm_of_a_study_has_rules_that_take_its_options(study):
    for arm in STUDIES[study]:
        assert Method(build_config(arm.recipe, parse_flags(arm.flags))).rollouts(
            1, [jaxagents.Task("q")]
        )
