"""The library's three entry points: `train`, `load` and `diagnose`."""

import os
from collections.abc import Mapping
from functools import partial
from os import PathLike, fspath
from typing import Any

from jaxagents.assembly.builder import check_for_training
from jaxagents.assembly.corpora import Corpora
from jaxagents.assembly.setup import Setup
from jaxagents.assembly.stored_weights import overrides_to_start_from
from jaxagents.assembly.teacher import teacher_config
from jaxagents.config.functions import refuse_while_importing
from jaxagents.config.recipes import Recipe, build_config, names_recipe, written_in
from jaxagents.config.unused import refuse_unused_servers
from jaxagents.inference.diagnosis import diagnose_team
from jaxagents.inference.trained import TrainedTeam
from jaxagents.runs.diagnosis import keep_diagnosis
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.resume.settings import settings_to_train
from jaxagents.support.progress import say
from jaxagents.support.secrets import masking_errors
from jaxagents.training.loop import OnStep, Run
from jaxagents.training.warm_start import starting_weights
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError


@masking_errors()
def train(
    recipe: Recipe,
    workdir: str | PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    on_step: OnStep | None = None,
    engine: Engine | None = None,
    trust: bool = False,
    start_from: str | PathLike | None = None,
) -> TrainedTeam:
    """Trains a team, or resumes its run if `workdir` holds that, and returns the trained team.

    Args:
        recipe: A name such as "mhgpo:demo", a path to a recipe, or a config of your own. A run
            that a name began goes on with its stored config, even if that recipe has changed.
        workdir: The run folder.
        overrides: Config values by dotted key, such as `{"steps": 10, "model.name": "..."}`.
        on_step: Called with each step's metrics.
        engine: What samples, in place of the JAX sampler.
        trust: Lets another's run go on with the code and servers that its stored config names.
        start_from: Whose weights to start from: a run as `DIR`, `DIR:STEP` or `DIR:best`.

    Example:
        team = jaxagents.train("mhgpo:demo", "runs/demo", {"steps": 20})
        print(team.evaluate())
    """
    refuse_while_importing()
    folder = RunFolder(fspath(workdir))
    if start_from is not None:
        overrides = overrides_to_start_from(fspath(start_from), overrides or {}, folder)
    config, header = settings_to_train(folder, recipe, overrides, trust)
    setup = Setup(config, folder.inputs_if_trained())
    check_for_training(setup, recipe, is_new=not folder.has_trained())
    teacher_setup = None
    if setup.needs_teacher and not config.teacher.source:
        teacher_folder = RunFolder(folder.teacher)
        declared, teacher_header = settings_to_train(teacher_folder, teacher_config(config))
        # The teacher has the student's data, and so shares its index.
        teacher_setup = Setup(declared, teacher_folder.inputs_if_trained(), setup.corpora)
        check_for_training(teacher_setup)
    with Run(setup, folder, header, engine).opened() as run:
        if teacher_setup and run.awaits_teacher():
            say("Stage 1: the teacher.")
            with Run(teacher_setup, teacher_folder, teacher_header, engine).opened() as first:
                first.train()
            say("Stage 2: the student.")
        run.train(on_step)
    folder = RunFolder(fspath(workdir))  # Opened anew, for what the first host put in a bucket.
    if config.mesh.sampler_devices:  # With no learner, every device can sample.
        config = build_config(config, {"mesh": {"data": 1, "fsdp": -1, "sampler_devices": 0}})
    return TrainedTeam(Setup(config, folder.inputs()), folder, folder.step(None))


@masking_errors()
def load(
    workdir: str | PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    step: int | str | None = None,
    trust: bool = False,
) -> TrainedTeam:
    """Returns the team of a run folder, with the weights of one of its checkpoints.

    Args:
        workdir: The run folder.
        overrides: Config values by dotted key, on top of those that the run stored.
        step: A step's number, or "best" for the best on the first evaluation set. Step 0 is the
            starting model. By default it is the latest.
        trust: Lets the team run the code, and reach the servers, that another's run names.

    Example:
        team = jaxagents.load("runs/demo", step="best")
        team.export("my-model")
    """
    return _team_of_run(workdir, overrides or {}, step, trust)


@masking_errors()
def diagnose(
    source: Recipe,
    overrides: Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    step: int | str | None = None,
    tasks: int = 128,
    replies: int = 4,
    trust: bool = False,
) -> dict[str, Any]:
    """Measures each role's influence, headroom and contribution, and gives it a verdict.

    Args:
        source: A run folder, or a recipe whose team is then untrained.
        overrides: Config values by dotted key.
        data: The tasks to draw from. By default it is the training data, so that no test question
            steers a choice.
        step: Which of a run's checkpoints, as in `load`.
        tasks: How many tasks are drawn.
        replies: How many replies are sampled at a call, and how many episodes a task gets.
        trust: As in `load`.

    Example:
        for role in jaxagents.diagnose("runs/demo", tasks=32)["roles"]:
            print(role["role"], role["verdict"])
    """
    if min(tasks, replies) < 2:
        raise UserError("A diagnosis needs at least 2 tasks and 2 replies.")
    overrides = overrides or {}

    def team_with(changes: Mapping[str, Any], corpora: Corpora | None) -> TrainedTeam:
        return run_or_recipe(source, {**overrides, **changes}, step, trust, corpora)

    diagnosis, folder = diagnose_team(team_with, data, tasks, replies)
    if folder and not any(key.startswith(("role", "team", "reward")) for key in overrides):
        keep_diagnosis(diagnosis, folder)
    return diagnosis


def run_or_recipe(
    source: Recipe,
    overrides: Mapping[str, Any],
    step: int | str | None,
    trust: bool,
    corpora: Corpora | None = None,
) -> TrainedTeam:
    """Returns a run's team, or a recipe's untrained one."""
    if isinstance(source, str | PathLike) and (
        os.path.isdir(source) or not names_recipe(fspath(source))
    ):
        return _team_of_run(source, overrides, step, trust, corpora)
    if step:
        raise UserError("An untrained recipe has only step 0.")
    setup = Setup(build_config(source, overrides), corpora=corpora)
    refuse_unused_servers(setup.config, overrides)
    return TrainedTeam(setup, untrained=partial(starting_weights, setup))


def _team_of_run(
    workdir: str | PathLike,
    overrides: Mapping[str, Any],
    step: int | str | None,
    trust: bool,
    corpora: Corpora | None = None,
) -> TrainedTeam:
    folder, overridden = RunFolder(fspath(workdir)), set(written_in(overrides))
    config = folder.config(overrides)
    refuse_unused_servers(config, overridden)
    return TrainedTeam(Setup(config, folder.inputs(), corpora), folder, step, overridden, trust)
