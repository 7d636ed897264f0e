"""A model's files, and the sampler and learner that a config asks for."""

import hashlib
import json
import shutil
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from jaxagents.buckets import round_up
from jaxagents.caches import cache_folder
from jaxagents.errors import UserError
from jaxagents.hub import model_folder, read_json
from jaxagents.learning.learner import Learner
from jaxagents.learning.losses import LossSettings
from jaxagents.learning.optimizer import Optimizer
from jaxagents.model import tiny
from jaxagents.model.architecture import Architecture
from jaxagents.model.decoder import Params
from jaxagents.model.sharding import make_mesh
from jaxagents.model.weights import save_weights
from jaxagents.rollout.chat import Chat
from jaxagents.rollout.vocabulary import Vocabulary
from jaxagents.run.backend import compute_dtype, pass_settings, tune_backend
from jaxagents.run.files import building
from jaxagents.sampling.replica import Replica, SamplerSettings
from jaxagents.sampling.sampler import Sampler
from jaxagents.tasks import world

TINY = "tiny"

_DESCRIPTION_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "tokenizer.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt"),
)


def find_model(name: str) -> Path:
    if name != TINY:
        return model_folder(name)
    recipe = Path(tiny.__file__).read_bytes() + repr(world.WORDS).encode()
    folder = cache_folder("models") / f"tiny-{hashlib.sha256(recipe).hexdigest()[:16]}"
    if not folder.exists():
        with building(folder) as draft:
            tiny.write_tiny_model(draft, world.WORDS)
    return folder


class Model:
    """All of a model but its weights, on the config's mesh."""

    def __init__(self, folder: Path, config: ConfigDict) -> None:
        tune_backend()
        self.folder, self._config = folder, config
        self.mesh = make_mesh(**config.mesh)
        self.arch = Architecture.from_config(read_json(folder / "config.json"))
        self.chat = Chat(Vocabulary(folder))
        self.dtype = compute_dtype(config.model.dtype)
        roles = [{**config.role, **own} for own in config.roles.values()] + [config.role]
        self.max_length = max(role["max_prompt_tokens"] + role["max_tokens"] for role in roles)
        if self.max_length > self.arch.max_positions:
            raise UserError(
                f"A role's max_prompt_tokens and max_tokens come to {self.max_length}, "
                f"and the model has {self.arch.max_positions} positions."
            )
        if self.chat.vocabulary.size > self.arch.vocab:
            raise UserError(f"The tokenizer in {folder} has more tokens than the model has rows.")

    def sampler(self, replica: type[Replica] = Replica) -> Sampler:
        vocabulary = self.chat.vocabulary
        sizes: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in self._config.sampler.items()
        }
        settings = SamplerSettings(
            self.arch, vocabulary.size, vocabulary.stop_ids, self.max_length, self.dtype, **sizes
        )
        return Sampler(settings, self.mesh, replica)

    def learner(self, optimizer: Optimizer | None = None, kind: type[Learner] = Learner) -> Learner:
        config = self._config
        settings = replace(
            pass_settings(self.arch, self.dtype, self.mesh, fused=config.model.fused_attention),
            vocab=self.chat.vocabulary.size,
            remat=config.model.remat,
            loss=from_section(LossSettings, config.loss),
        )
        buckets = list(config.learner.pack_tokens)
        if max(buckets) < self.max_length:
            buckets.append(round_up(self.max_length, 256))
        optimizer = optimizer or from_section(Optimizer, config.optimizer)
        return kind(settings, optimizer, self.mesh, buckets)

    def frozen(self, params: Params) -> Params:
        """A copy in the compute type, which an update's donation does not touch."""
        return jax.tree.map(lambda leaf: jnp.array(leaf, self.dtype), params)

    def describe_in(self, folder: Path) -> None:
        """Copies the config, tokenizer, template and stop ids."""
        for name in _DESCRIPTION_FILES:
            if (self.folder / name).is_file():
                shutil.copyfile(self.folder / name, folder / name)

    def export(self, params: Params, folder: Path) -> None:
        """Writes a Hugging Face folder, in float32: rounding could erase a short run's changes."""
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise UserError(f"{folder} is not empty. Export to a new folder.")
        with building(folder) as draft:
            self.describe_in(draft)
            config = read_json(draft / "config.json")
            config.update(dict.fromkeys({"dtype", "torch_dtype"} & {"dtype", *config}, "float32"))
            # `generate` reads stop ids from this file alone.
            generation = read_json(draft / "generation_config.json")
            generation["eos_token_id"] = list(self.chat.vocabulary.stop_ids)
            (draft / "config.json").write_text(json.dumps(config, indent=2))
            (draft / "generation_config.json").write_text(json.dumps(generation, indent=2))
            save_weights(params, self.arch, draft)


def from_section(kind: Any, section: ConfigDict | dict) -> Any:
    """A dataclass filled from the keys of the same names."""
    return kind(**{field.name: section[field.name] for field in fields(kind)})
