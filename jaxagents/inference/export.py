"""Writes weights as a folder that transformers or peft loads."""

import json
from os import PathLike
from pathlib import Path

from ml_collections import ConfigDict

from jaxagents.assembly.models import Model
from jaxagents.assembly.questions import EXPORTED_FILE, write_seen
from jaxagents.config.roles import ENDPOINT, FROZEN, POLICY, WeightsName, roles_of, trained_weights
from jaxagents.data.seen import SeenQuestions
from jaxagents.models.checkpoints.saving import save_weights
from jaxagents.models.decoder import Params
from jaxagents.models.families import text_config
from jaxagents.support.files import building, local_path
from jaxagents.support.hub import read_json
from jaxagents.types.errors import UserError, unknown


def new_folder(name: str | PathLike) -> Path:
    """Returns the path to export to, and refuses one that holds anything."""
    folder = local_path(name, "An export")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Export to a new folder.")
    return folder


def weights_of(config: ConfigDict, role: str | None) -> WeightsName:
    """Returns the name of the weights to export: a role's, or the only trained ones."""
    named, trained = roles_of(config)[1], trained_weights(config)
    if role is None and len(trained) > 1:
        apart = [name for name in named if named[name].trained and named[name].weights != POLICY]
        raise UserError(f"The roles {apart} have weights of their own. Name a role to export.")
    if role is None:
        return trained[0] if trained else FROZEN
    # Were it not a known role, a misspelt name would export another role's weights.
    if role not in (*named, POLICY):
        raise unknown("role", role, (*named, POLICY))
    if (weights := named[role].weights if role in named else POLICY) == ENDPOINT:
        raise UserError(f"{role!r} runs on an endpoint, so its weights are not here.")
    return weights


def export_model(
    model: Model, params: Params, folder: Path, seen: SeenQuestions | None = None
) -> None:
    """Writes a Hugging Face model folder, with the questions that its weights have `seen`.

    The weights are float32, as rounding could erase a short run's changes.
    """
    with building(folder) as draft:
        if seen:
            write_seen(draft / EXPORTED_FILE, seen)
        model.describe_in(draft)
        config = text_config(read_json(draft / "config.json"))
        config.pop("quantization_config", None)
        if "mtp_num_hidden_layers" in config:  # Multi-token prediction heads are not kept.
            config["mtp_num_hidden_layers"] = 0
        config["dtype"] = "float32"
        if "torch_dtype" in config:
            config["torch_dtype"] = "float32"
        # `generate` reads stop ids from this file alone.
        generation = read_json(draft / "generation_config.json")
        generation["eos_token_id"] = list(model.chat.vocabulary.stop_ids)
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        (draft / "generation_config.json").write_text(json.dumps(generation, indent=2))
        save_weights(params, model.arch, draft)
