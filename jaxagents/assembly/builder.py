"""Checks a setup and builds its models. `train`, `Trainer.from_recipe` and `load` all start here.

Whatever can be refused is refused before any weights are loaded or any passage is embedded.
"""

from functools import partial
from typing import NamedTuple

from jaxagents.assembly.data_checks import check_sets, refuse_unused_metric
from jaxagents.assembly.method import Method
from jaxagents.assembly.models import Models, model_folders
from jaxagents.assembly.setup import Setup
from jaxagents.assembly.teacher import Teacher, find_teacher, teacher_architecture
from jaxagents.config.recipes import Recipe
from jaxagents.config.roles import CRITIC, learning_rates
from jaxagents.config.unused import check_unused
from jaxagents.distributed import hosts
from jaxagents.runs.folder import RunFolder
from jaxagents.tools.folders import remove_leftovers
from jaxagents.types.errors import UserError


class Built(NamedTuple):
    """Holds a config's models, and its teacher if `teacher.source` names one. None has weights."""

    models: Models
    teacher: Teacher | None = None


def check_for_training(setup: Setup, recipe: Recipe | None = None, is_new: bool = False) -> None:
    """Refuses a team, a method or data that cannot be trained. It needs no model.

    Args:
        setup: What to check.
        recipe: What the user's command named, so that its ignored settings can be named. Without
            it, as for a teacher's run, nothing is said of the settings or of the data.
        is_new: Whether nothing has been trained yet. A stored run keeps the metric it began with.
    """
    config = setup.config
    setup.team.check_reward()
    _ = setup.method  # Making it checks the rules.
    if not learning_rates(config) and config.steps:
        raise UserError("No role is trained, so there is nothing to take steps for.")
    if recipe is not None:
        check_unused(config, recipe, lambda other: Method(other).reads)
    setup.stream()
    if is_new:
        refuse_unused_metric(config, setup.training, setup.held_out)
    check_sets(config, setup.training, setup.held_out, quiet=recipe is None)


def build(setup: Setup, folder: RunFolder | None = None, *, trains: bool) -> Built:
    """Returns a setup's models, fitted to this job's devices. Every host must call it.

    Args:
        setup: Its config names the models.
        folder: A run whose stored model files, and whose copy of its teacher, are used.
        trains: If false, the models only sample, and none of the run's rules is imported.
    """
    config = setup.config
    remove_leftovers()
    folders = hosts.with_heartbeat(partial(model_folders, config, folder))
    if not trains:
        return Built(Models(folders, config))
    needs = setup.method.needs
    models = Models(folders, config, needs, teacher_architecture(config, needs, folder))
    if CRITIC in needs:
        _refuse_what_a_critic_cannot_read(models, setup.method)
    teacher = None
    if setup.needs_teacher and config.teacher.source:
        teacher = find_teacher(setup, models, folder)
    hosts.with_heartbeat(setup.corpora.check)  # The models' sizes depend on the corpus's.
    models.fit_to_memory()
    return Built(models, teacher)


def _refuse_what_a_critic_cannot_read(models: Models, method: Method) -> None:
    """Refuses a second tokenizer, as the critic is a copy of `model.name` and has only its ids."""
    reads_all = any(rule.declared.critic_inputs for rule in method.rules)
    for key, model in models.items():
        if model.chat.vocabulary.name and (model.trained or reads_all):
            raise UserError(
                f"The critic cannot read the calls of {key!r}, whose model has another tokenizer "
                "than model.name. Use a credit rule that needs no critic."
            )
