"""A run's models: their files, and the samplers and learners that a config asks for."""

import hashlib
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxagents.backends.choice import keep_compiled_programs, local_backend
from jaxagents.backends.memory import refuse_above
from jaxagents.backends.placement import Placement
from jaxagents.config.roles import FROZEN, from_section, model_names, model_of, on_model
from jaxagents.demo import tiny, worlds
from jaxagents.distributed import hosts
from jaxagents.learning.learner import Learner
from jaxagents.learning.optimizer import Optimizer
from jaxagents.models.architecture import Architecture
from jaxagents.models.decoder import Params, param_shapes, stacks
from jaxagents.models.families import has_vision, read_architecture
from jaxagents.models.lora import adapted
from jaxagents.models.sharding import make_meshes
from jaxagents.models.weights import cast
from jaxagents.runs.references import Reference
from jaxagents.sampling.replica import Replica
from jaxagents.sampling.sampler import Sampler
from jaxagents.sampling.samplers import Samplers
from jaxagents.support.caches import cache_folder, is_intact, new_entry
from jaxagents.support.hub import model_config, model_folder, read_json
from jaxagents.support.progress import say
from jaxagents.text.chat import Chat
from jaxagents.text.tokenizer import DESCRIPTION_FILES
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.training.corpora import index_bytes
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError


def find_model(name: str) -> Path:
    if (reference := Reference.of(name)).is_run():
        return reference.model_files()
    if not is_tiny(name):
        return model_folder(name)
    kind, _, world = name.partition(":")
    words = worlds.words_of(world)
    recipe = Path(tiny.__file__).read_bytes() + repr((kind, words)).encode()
    folder = cache_folder("models") / f"tiny-{hashlib.sha256(recipe).hexdigest()[:16]}"
    if not is_intact(folder):
        with new_entry(folder) as draft:
            tiny.write_tiny_model(draft, words, kind)
    return folder


def find_models(config: ConfigDict) -> dict[str, Path]:
    folders = {}
    for key, name in model_names(config).items():
        folders[key] = find_model(name)
        if has_vision(read_json(folders[key] / "config.json")):
            say(f"{name} also holds a vision tower. Only its text model is loaded.")
    return folders


def architecture_of(name: str) -> Architecture:
    """It fetches no weights."""
    is_local = is_tiny(name) or Reference.of(name).is_run()
    return read_architecture(model_config(str(find_model(name)) if is_local else name))


def is_tiny(name: str) -> bool:
    return name.partition(":")[0] in (tiny.TINY, tiny.MATCHING)


class Model(Placement):
    """All of a model but its weights, on this job's devices. A run that trains gives `needs`."""

    def __init__(
        self,
        folder: Path,
        config: ConfigDict,
        needs: Collection | None = None,
        key: str | None = "",
    ) -> None:
        keep_compiled_programs()
        arch = read_architecture(read_json(folder / "config.json"))
        backend = local_backend(config.backend)

        def index() -> int | None:
            return index_bytes(config, jax.local_device_count()) if backend.memory else 0

        mesh, sampler_mesh = make_meshes(**config.mesh)
        super().__init__(config, arch, mesh, backend, needs, index, sampler_mesh, key)
        self.learns = hosts.index() in hosts.of(mesh)
        """False on a host that only samples. It holds shapes in place of the learner's weights."""
        self.folder, self.chat = folder, Chat(Vocabulary(folder))
        if self.chat.vocabulary.size > self.arch.vocab:
            raise UserError(f"The tokenizer in {folder} has more tokens than the model has rows.")

    def sampler(self, replica: Callable[..., Replica] = Replica) -> Sampler:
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


class Models(dict[str, Model]):
    """By key. They share the devices, and `main` is the one that `model.name` names."""

    def __init__(
        self, folders: Mapping[str, Path], config: ConfigDict, needs: Collection | None = None
    ) -> None:
        super().__init__({key: Model(path, config, needs, key) for key, path in folders.items()})
        self.config, self.main = config, self[""]
        self.chats = {key: model.chat for key, model in self.items()}
        earlier: list[Vocabulary] = []
        for key, model in self.items():
            model.peers, own = list(self.values()), model.chat.vocabulary
            own.name = next((other.name for other in earlier if own.agrees_with(other)), key)
            earlier.append(own)

    def of(self, weights: str) -> Model:
        return self[model_of(weights)]

    def check(self) -> None:
        """Refuses what cannot be trained here. Every host must call it."""
        for key, model in self.items():
            # Hosts may have different room, and must run the same programs.
            model.pack_tokens = tuple(min(hosts.all_gather(model.pack_tokens), key=max))
            if "full" in hosts.all_gather(model.remat):
                model.remat = "full"
            if model.lora and model.trained and model.arch.experts:
                layers, name = (
                    stacks(param_shapes(model.arch)["layers"]),
                    model_names(self.config)[key],
                )
                if not any(adapted(model.lora, stack) for stack in layers):
                    raise UserError(
                        f"Experts get no adapters, so lora.targets names nothing in {name}."
                    )
                say(f"The experts and routers of {name} get no adapters, and stay as they are.")
        if limit := self.main.backend.memory:
            refuse_above(self.main.memory(), limit)
        if advice := self.main.cramped():
            say(f"Warning: {advice}.")

    def sampler(self, replica: Callable[..., Replica] = Replica) -> Engine:
        if len(self) == 1:
            return self.main.sampler(replica)
        return Samplers({key: model.sampler(replica) for key, model in self.items()})  # type: ignore[return-value]

    def publish(self, engine: Engine, trained: Mapping[str, Params]) -> None:
        for key, model in self.items():
            if own := {name: trained[name] for name in model.published}:
                engine.publish(own, on_model(FROZEN, key) if model.lora else None)

    def fused_attention(self) -> dict[str, bool]:
        """Where every model has it."""
        each = [model.fused_attention() for model in self.values()]
        return {part: all(one[part] for one in each) for part in each[0]}
