"""`train`: the run that trains a recipe's teacher, if it declares one, and then its own."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.functions import refuse_while_importing
from jaxagents.config.overrides import flatten
from jaxagents.config.recipes import Recipe, build_config, plain
from jaxagents.config.roles import TEACHER
from jaxagents.config.unused import check_unused
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.inputs import Inputs
from jaxagents.support.progress import say
from jaxagents.support.secrets import masking_errors
from jaxagents.training.data_checks import refuse_unused_metric
from jaxagents.training.loop import OnStep, Run
from jaxagents.training.origins import overrides_to_start_from
from jaxagents.training.setup import Setup
from jaxagents.training.teacher import needs_teacher
from jaxagents.training.trained import TrainedTeam
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError

_INHERITED = (
    *("seed", "model", "lora", "data", "warm_start", "mesh", "sampler", "checkpoint"),
    *("eval", "log", "backend"),
)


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
    """Trains a team, or resumes if `workdir` holds this run.

    Args:
        recipe: A name such as "mhgpo:demo", a path to a recipe, or a config of your own. A run
            that a name began goes on with its stored config, even if that recipe has changed.
        workdir: The run folder.
        overrides: Config values by dotted key, such as `{"steps": 10, "model.name": "..."}`.
        on_step: Called with each step's metrics.
        engine: What samples, in place of the JAX sampler.
        trust: Lets another's run go on with the code and servers that its stored config names.
        start_from: Whose weights to start from: a run as `DIR`, `DIR:STEP` or `DIR:best`.
    """
    refuse_while_importing()
    folder = RunFolder(fspath(workdir))
    if start_from is not None:
        overrides = overrides_to_start_from(fspath(start_from), overrides or {}, folder)
    config = folder.config_to_train(recipe, overrides, trust)
    setup, first = Setup(config, stored=_kept(folder)), None
    check_unused(config, recipe, TEACHER in setup.method.needs)
    if not folder.has_trained():
        refuse_unused_metric(config, setup.training, setup.held_out)
    if needs_teacher(setup) and not config.teacher.source:
        own = RunFolder(folder.teacher)
        declared = own.config_to_train(teacher_config(config), None)
        first = Setup(declared, setup.corpora, _kept(own))  # The same data has the same index.
    with Run(setup, folder, engine).opened() as run:
        if first and run.awaits_teacher():
            say("Stage 1: the teacher.")
            with Run(first, own, engine).opened() as teacher:
                teacher.train()
            say("Stage 2: the student.")
        run.train(on_step)
    folder = RunFolder(fspath(workdir))  # Opened anew, for what the first host put in a bucket.
    if config.mesh.sampler_devices:  # With no learner, every device can sample.
        config = build_config(config, {"mesh": {"data": 1, "fsdp": -1, "sampler_devices": 0}})
    return TrainedTeam(config, folder, folder.step(None))


def _kept(folder: RunFolder) -> Inputs | None:
    return folder.inputs() if folder.has_trained() else None


def teacher_config(config: ConfigDict) -> ConfigDict:
    """The recipe that `teacher.recipe` declares, with the student's model and data."""
    section = config.teacher
    if not section.recipe:
        raise UserError("This run needs a teacher. Set teacher.source or teacher.recipe.")
    shared = {key: config[key] for key in _INHERITED}
    shared["role"] = {key: config.role[key] for key in ("system", "chat", "template_args")}
    inherited = dict(flatten(plain(shared)))
    shared["redact"] = [name for name in config.redact if name in inherited or "." not in name]
    first = build_config(section.recipe, shared | {"steps": section.steps})
    if first.teacher.recipe and not first.teacher.source:
        raise UserError(f"The teacher's recipe {section.recipe} trains a teacher of its own.")
    return first
