"""A model's files, and the sampler and learner that a config asks for."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from jaxagents.buckets import round_up
from jaxagents.caches import cache_folder
from jaxagents.errors import UserError
from jaxagents.files import building
from jaxagents.hub import model_folder, read_json
from jaxagents.learning.learner import Learner
from jaxagents.learning.losses import LossSettings
from jaxagents.learning.optimizer import Optimizer
from jaxagents.model import tiny
from jaxagents.model.architecture import Architecture
from jaxagents.model.decoder import Params, param_shapes
from jaxagents.model.lora import Lora
from jaxagents.model.sharding import make_mesh, param_shardings
from jaxagents.rollout.chat import Chat
from jaxagents.rollout.setting import ENDPOINT
from jaxagents.rollout.tokenizer import DESCRIPTION_FILES
from jaxagents.rollout.vocabulary import Vocabulary
from jaxagents.run.backend import compute_dtype, pass_settings, tune_backend
from jaxagents.run.roles import all_roles, from_section
from jaxagents.sampling.replica import Replica, SamplerSettings
from jaxagents.sampling.sampler import Sampler
from jaxagents.tasks import worlds


def find_model(name: str) -> Path:
    if not is_tiny(name):
        return model_folder(name)
    words = worlds.words_of(name.partition(":")[2])
    recipe = Path(tiny.__file__).read_bytes() + repr(words).encode()
    folder = cache_folder("models") / f"tiny-{hashlib.sha256(recipe).hexdigest()[:16]}"
    if not folder.exists():
        with building(folder) as draft:
            tiny.write_tiny_model(draft, words)
    return folder


def is_tiny(name: str) -> bool:
    return name.partition(":")[0] == "tiny"


def lora_of(config: ConfigDict) -> Lora | None:
    rank, targets = config.lora.rank, tuple(dict.fromkeys(config.lora.targets))
    return Lora(rank, targets) if rank else None


def _longest_call(config: ConfigDict) -> int:
    local = [role for role in all_roles(config) if role.weights != ENDPOINT]
    return max((role.max_prompt_tokens + role.max_tokens for role in local), default=2)


def pack_sizes(config: ConfigDict) -> list[int]:
    """The config's, and as many larger ones as the longest call needs."""
    sizes, longest = list(config.learner.pack_tokens), _longest_call(config)
    while max(sizes) < longest:
        sizes.append(round_up(min(max(sizes) * 3 // 2, longest), 256))
    return sizes


class Model:
    """All of a model but its weights, on the config's mesh."""

    def __init__(self, folder: Path, config: ConfigDict) -> None:
        tune_backend()
        self.folder, self.config = folder, config
        self.mesh = make_mesh(**config.mesh)
        self.arch = Architecture.from_config(read_json(folder / "config.json"))
        self.lora = lora_of(config)
        if self.lora:
            self.arch = replace(self.arch, adapter_scale=config.lora.alpha / self.lora.rank)
        self.chat = Chat(Vocabulary(folder))
        self.dtype = compute_dtype(config.model.dtype)
        self.start_dtype = self.dtype if self.lora else jnp.dtype("float32")
        """Under adapters the starting weights are never trained, so they need no more."""
        self.max_length = _longest_call(config)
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
            for key, value in self.config.sampler.items()
        }
        settings = SamplerSettings(
            self.arch, vocabulary.size, vocabulary.stop_ids, self.max_length, self.dtype, **sizes
        )
        return Sampler(settings, self.mesh, replica)

    def learner(
        self, optimizer: Optimizer | None = None, kind: type[Learner] = Learner, **changes: Any
    ) -> Learner:
        """`changes` are fields of `PassSettings`. By default it trains what the config says."""
        config = self.config
        loss = {**config.loss, "value_clip": config.critic.clip}
        own: dict[str, Any] = {
            "vocab": self.chat.vocabulary.size,
            "remat": config.model.remat,
            "loss": from_section(LossSettings, loss),
            "lora": self.lora,
        }
        usual = pass_settings(self.arch, self.dtype, self.mesh, fused=config.model.fused_attention)
        optimizer = optimizer or from_section(Optimizer, config.optimizer)
        return kind(replace(usual, **own | changes), optimizer, self.mesh, pack_sizes(config))

    def layout(self, dtype: Any) -> Params:
        """The shape, type and sharding of the whole model's weights."""
        shapes = param_shapes(self.arch)
        return jax.tree.map(
            lambda leaf, to: jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=to),
            shapes,
            param_shardings(shapes, self.arch, self.mesh),
        )

    def frozen(self, params: Params) -> Params:
        """A copy in the compute type, which an update's donation does not touch."""
        return jax.tree.map(lambda leaf: jnp.array(leaf, self.dtype), params)

    def describe_in(self, folder: Path) -> None:
        """Copies the config, tokenizer, template and stop ids."""
        for name in DESCRIPTION_FILES:
            if (self.folder / name).is_file():
                shutil.copyfile(self.folder / name, folder / name)
