"""A model's files, and the sampler and learner that a config asks for."""

import hashlib
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxagents.backends.choice import keep_compiled_programs, local_backend
from jaxagents.backends.memory import refuse_above
from jaxagents.backends.placement import Placement
from jaxagents.config.roles import from_section
from jaxagents.demo import tiny, worlds
from jaxagents.learning.learner import Learner
from jaxagents.learning.optimizer import Optimizer
from jaxagents.models.architecture import Architecture
from jaxagents.models.decoder import Params
from jaxagents.models.sharding import make_meshes
from jaxagents.models.weights import cast
from jaxagents.sampling.replica import Replica
from jaxagents.sampling.sampler import Sampler
from jaxagents.support import hosts
from jaxagents.support.caches import cache_folder, is_sound, new_entry
from jaxagents.support.hub import model_folder, read_json
from jaxagents.text.chat import Chat
from jaxagents.text.tokenizer import DESCRIPTION_FILES
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.training.corpora import index_bytes
from jaxagents.types.errors import UserError


def find_model(name: str) -> Path:
    if not is_tiny(name):
        return model_folder(name)
    words = worlds.words_of(name.partition(":")[2])
    recipe = Path(tiny.__file__).read_bytes() + repr(words).encode()
    folder = cache_folder("models") / f"tiny-{hashlib.sha256(recipe).hexdigest()[:16]}"
    if not is_sound(folder):
        with new_entry(folder) as draft:
            tiny.write_tiny_model(draft, words)
    return folder


def is_tiny(name: str) -> bool:
    return name.partition(":")[0] == "tiny"


class Model(Placement):
    """All of a model but its weights, on this job's devices. A run that trains gives `needs`."""

    def __init__(self, folder: Path, config: ConfigDict, needs: Collection | None = None) -> None:
        keep_compiled_programs()
        arch = Architecture.from_config(read_json(folder / "config.json"))
        backend = local_backend(config.backend)

        def index() -> int | None:
            return index_bytes(config, jax.local_device_count()) if backend.memory else 0

        mesh, sampler_mesh = make_meshes(**config.mesh)
        super().__init__(config, arch, mesh, backend, needs, index, sampler_mesh)
        self.learns = hosts.index() in hosts.of(mesh)
        """False on a host that only samples. It holds shapes in place of the learner's weights."""
        self.folder, self.chat = folder, Chat(Vocabulary(folder))
        if self.chat.vocabulary.size > self.arch.vocab:
            raise UserError(f"The tokenizer in {folder} has more tokens than the model has rows.")

    def refuse_what_cannot_fit(self) -> None:
        """Every host must call it. They may have different room, and must make the same packs."""
        self.pack_tokens = tuple(min(hosts.share(self.pack_tokens), key=max))
        if self.backend.memory:
            refuse_above(self.memory(), self.backend.memory)

    def sampler(self, replica: type[Replica] = Replica) -> Sampler:
        vocabulary = self.chat.vocabulary
        settings = self.sampler_settings(vocabulary.size, vocabulary.stop_ids)
        return Sampler(settings, self.sampler_mesh, replica, self.mesh)

    def learner(
        self, optimizer: Optimizer | None = None, kind: type[Learner] = Learner, **changes: Any
    ) -> Learner:
        """`changes` are fields of `PassSettings`. By default it trains what the config says."""
        settings = replace(self.pass_settings(self.chat.vocabulary.size), **changes)
        optimizer = optimizer or from_section(Optimizer, self.config.optimizer)
        stream = self.backend.stream(self.mesh, bool(self.lag) and self.sampler_mesh == self.mesh)
        return kind(settings, optimizer, self.mesh, self.pack_tokens, stream)

    def frozen(self, params: Params) -> Params:
        """A copy in the compute type, which an update's donation does not touch."""
        return cast(params, self.dtype) if self.learns else params

    def describe_in(self, folder: Path) -> None:
        """Copies the config, tokenizer, template and stop ids."""
        for name in DESCRIPTION_FILES:
            if (self.folder / name).is_file():
                shutil.copyfile(self.folder / name, folder / name)
