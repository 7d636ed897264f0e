"""Writes weights as a folder that transformers or peft loads."""

import json
from pathlib import Path

from jaxagents.errors import UserError
from jaxagents.files import building
from jaxagents.hub import read_json
from jaxagents.model.decoder import Params
from jaxagents.model.weights import save_weights
from jaxagents.run.models import Model


def refuse_used(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Export to a new folder.")


def export_model(model: Model, params: Params, folder: Path) -> None:
    """In float32, as rounding could erase a short run's changes."""
    with building(folder) as draft:
        model.describe_in(draft)
        config = read_json(draft / "config.json")
        config.update(dict.fromkeys({"dtype", "torch_dtype"} & {"dtype", *config}, "float32"))
        # `generate` reads stop ids from this file alone.
        generation = read_json(draft / "generation_config.json")
        generation["eos_token_id"] = list(model.chat.vocabulary.stop_ids)
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        (draft / "generation_config.json").write_text(json.dumps(generation, indent=2))
        save_weights(params, model.arch, draft)
