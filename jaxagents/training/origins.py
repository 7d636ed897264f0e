"""Where a model's first weights come from: its own files, or a step of another run."""

import os
from collections.abc import Mapping
from typing import Any

from jaxagents.config.overrides import flatten
from jaxagents.config.recipes import plain
from jaxagents.config.roles import POLICY, kind_of, model_names, model_of, roles_of
from jaxagents.models.decoder import Params
from jaxagents.models.weights import cast, load_weights
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.references import Reference
from jaxagents.runs.storage import in_bucket
from jaxagents.training.model import Model, Models
from jaxagents.training.stored_weights import StoredWeights
from jaxagents.types.errors import UserError


def first_weights(model: Model, dtype: Any) -> Params:
    source = Reference.of(model_names(model.config)[model.key])
    if not source.is_run():
        return load_weights(model.folder, model.arch, model.mesh, dtype)
    folder = RunFolder(source.run)
    theirs = folder.config({"mesh": model.config.mesh})
    stored = StoredWeights(
        Models(folder.checked_models(theirs), theirs), folder, folder.step(source.step)
    )
    return cast(stored.whole(source.weights(folder)), dtype)


def overrides_to_start_from(name: str, given: Mapping[str, Any], own: RunFolder) -> dict[str, Any]:
    """`given`, with every model of that run in place of the recipe's, and no warm start."""
    source, given = Reference.of(name), dict(flatten(plain(given)))
    if "model.name" in given:
        raise UserError(
            "A run that starts from another has that run's model. Leave model.name out."
        )
    run = source.run if in_bucket(source.run) else os.path.abspath(os.path.expanduser(source.run))
    if own.has_trained():  # The other run may have gone on since, or have gone.
        stored = dict(flatten(own.stored()["config"]))
        before = Reference.of(stored["model.name"])
        if before.run == run and source.step in (None, "best", before.step):
            models = {k: v for k, v in stored.items() if str(v).startswith(f"{run}:{before.step}")}
            return {"warm_start.steps": 0, **models, **given}
    folder = RunFolder(run)
    config, start = folder.config(), f"{run}:{folder.step(source.step)}"
    models, first_with = {"model.name": start}, dict[str, str]()
    for role, one in roles_of(config)[1].items():
        if model_of(one.weights) or (one.trained and kind_of(one.weights) != POLICY):
            models[f"roles.{role}.model"] = f"{start}@{first_with.setdefault(one.weights, role)}"
    return {"warm_start.steps": 0, **models, **given}
