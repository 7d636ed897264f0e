"""A run's models: their files, and the samplers and learners that a config asks for."""

import hashlib
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxagents.assembly.corpora import index_bytes
from jaxagents.backends.choice import keep_compiled_programs, local_backend
from jaxagents.backends.memory import refuse_above
from jaxagents.backends.placement import Placement
from jaxagents.config.roles import FROZEN, MAIN_MODEL, WeightsName, model_names
from jaxagents.demo import tiny, worlds
from jaxagents.distributed import hosts
from jaxagents.learning.learner import Learner, Programs, programs
from jaxagents.learning.optimizer import Optimizer
from jaxagents.models.architecture import Architecture
from jaxagents.models.decoder import Params, param_shapes, stacks
from jaxagents.models.families import has_vision, read_architecture
from jaxagents.models.lora import adapted
from jaxagents.models.sharding import make_meshes
from jaxagents.models.weights import cast
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.references import Reference
from jaxagents.sampling.replica import Replica
from jaxagents.sampling.sampler import MultiModelSampler, Sampler
from jaxagents.support.caches import cache_folder, is_intact, new_entry
from jaxagents.support.hub import model_config, model_folder, read_json
from jaxagents.support.progress import say
from jaxagents.text.chat import Chat
from jaxagents.text.tokenizer import DESCRIPTION_FILES
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError


def find_model(name: str) -> Path:
    """Returns the folder of a model: a hub's, a local one, another run's, or a demo's tiny one."""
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


def model_folders(config: ConfigDict, run: RunFolder | None = None) -> dict[str, Path]:
    """Returns the folder of each of a config's models by its key: a `run`'s copy, or the source."""
    if run:
        return run.checked_models(config)
    folders = {}
    for key, name in model_names(config).items():
        folders[key] = find_model(name)
        if has_vision(read_json(folders[key] / "config.json")):
            say(f"{name} also holds a vision tower. Only its text model is loaded.")
    return folders


def architecture_of(name: str) -> Architecture:
    """Returns a model's architecture, without fetching its weights."""
    is_local = is_tiny(name) or Reference.of(name).is_run()
    return read_architecture(model_config(str(find_model(name)) if is_local else name))


def is_tiny(name: str) -> bool:
    """Returns whether a name is that of a demo's generated model."""
    return name.partition(":")[0] in (tiny.TINY, tiny.MATCHING)


class Model(Placement):
    """Holds all of a model except its weights: its files, its tokenizer and its place on devices.

    Attributes:
        folder: Has its config and its tokenizer.
        chat: Makes its prompts.
        learns: False on a host that only samples, which holds shapes in place of trained weights.
    """

    def __init__(
        self,
        folder: Path,
        config: ConfigDict,
        needs: Collection | None = None,
        key: str | None = MAIN_MODEL,
        teacher: Architecture | None = None,
        peers: list[Any] | None = None,
    ) -> None:
        """Reads the model in `folder`. The other arguments are those of `Placement`."""
        keep_compiled_programs()
        arch = read_architecture(read_json(folder / "config.json"))
        backend = local_backend(config.backend)

        def index() -> int | None:
            return index_bytes(config, jax.local_device_count()) if backend.memory else 0

        vocabulary = Vocabulary(folder)
        if vocabulary.size > arch.vocab:
            raise UserError(f"The tokenizer in {folder} has more tokens than the model has rows.")
        others = (peer.chat.vocabulary for peer in peers or ())
        vocabulary.name = next((v.name for v in others if vocabulary.agrees_with(v)), key or "")
        mesh, sampler_mesh = make_meshes(**config.mesh)
        super().__init__(
            config, arch, mesh, backend, needs, index, sampler_mesh, key, teacher, peers
        )
        self.folder, self.chat = folder, Chat(vocabulary)
        self.learns = hosts.index() in hosts.of(mesh)

    def sampler(self, replica: Callable[..., Replica] = Replica) -> Sampler:
        """Returns a JAX engine for this model. It has no weights until they are published."""
        vocabulary = self.chat.vocabulary
        settings = self.sampler_settings(vocabulary.size, vocabulary.stop_ids)
        return Sampler(settings, self.sampler_mesh, replica, self.mesh)

    def programs(self, critic: bool = False) -> Programs:
        """Returns the jitted functions that train this model, or a critic that is a copy of it."""
        settings = replace(self.pass_settings(self.chat.vocabulary.size), critic=critic)
        return programs(settings, self.optimizer, self.mesh)

    def learner(
        self,
        optimizer: Optimizer | None = None,
        kind: type[Learner] = Learner,
        pack_tokens: Sequence[int] = (),
        **changes: Any,
    ) -> Learner:
        """Returns a learner as the config describes it. `changes` are fields of `PassSettings`."""
        settings = replace(self.pass_settings(self.chat.vocabulary.size), **changes)
        stream = self.backend.stream(self.mesh, bool(self.lag) and self.sampler_mesh == self.mesh)
        optimizer = optimizer or self.optimizer
        return kind(settings, optimizer, self.mesh, pack_tokens or self.pack_tokens, stream)

    def frozen(self, params: Params) -> Params:
        """Returns a copy of weights in the compute type, which no update will consume."""
        return cast(params, self.dtype) if self.learns else params

    def describe_in(self, folder: Path) -> None:
        """Copies the config, tokenizer, template and stop ids into a folder."""
        for name in DESCRIPTION_FILES:
            if (self.folder / name).is_file():
                shutil.copyfile(self.folder / name, folder / name)


class Models(dict[str, Model]):
    """Maps each model's key to the model. They all share the devices.

    Attributes:
        main: The model that `model.name` names.
        chats: Each model's `chat`, by its key.
        all_gather: Gathers a value from each of the hosts that learn.
    """

    def __init__(
        self,
        folders: Mapping[str, Path],
        config: ConfigDict,
        needs: Collection | None = None,
        teacher: Architecture | None = None,
    ) -> None:
        peers: list[Model] = []
        for key, folder in folders.items():
            held_teacher = teacher if key == MAIN_MODEL else None
            self[key] = Model(folder, config, needs, key, held_teacher, peers)
        self.config, self.main = config, self[MAIN_MODEL]
        self.chats = {key: model.chat for key, model in self.items()}
        self.all_gather = partial(hosts.all_gather, among=hosts.of(self.main.mesh))

    def of(self, weights: str) -> Model:
        """Returns the model that the weights of this name belong to."""
        return self[WeightsName(weights).model]

    def fit_to_memory(self) -> None:
        """Settles sizes that suit every host, and refuses what cannot be trained on them."""
        for key, model in self.items():
            # Hosts may have different room, and must run the same programs.
            model.pack_tokens = tuple(min(hosts.all_gather(model.pack_tokens), key=max))
            if "full" in hosts.all_gather(model.remat):
                model.remat = "full"
            if model.lora and model.trained and model.arch.experts:
                name = model_names(self.config)[key]
                layers = stacks(param_shapes(model.arch)["layers"])
                if not any(adapted(model.lora, stack) for stack in layers):
                    raise UserError(
                        f"lora.targets names nothing in {name}. To adapt its experts, add experts."
                    )
                if "experts" not in model.lora.targets:
                    say(f"The experts of {name} get no adapters, unless lora.targets has experts.")
        if not any(model.arch.experts for model in self.values()):
            if self.main.lora and "experts" in self.main.lora.targets:
                raise UserError("lora.targets has experts, and the model has none.")
            if self.main.mesh.shape["expert"] > 1:
                raise UserError("mesh.expert is set, and the model has no experts. Use mesh.fsdp.")
        if limit := self.main.backend.memory:
            refuse_above(self.main.memory(), limit)
        if advice := self.main.cramped():
            say(f"Warning: {advice}.")

    def sampler(self, replica: Callable[..., Replica] = Replica) -> Engine:
        """Returns one JAX engine for all the models."""
        if len(self) == 1:
            return self.main.sampler(replica)
        return MultiModelSampler({key: model.sampler(replica) for key, model in self.items()})  # type: ignore[return-value]

    def publish(self, engine: Engine, weights: Mapping[WeightsName, Params]) -> None:
        """Gives an engine the weights that change from step to step, a model at a time."""
        for key, model in self.items():
            if of_model := {str(name): weights[name] for name in model.published}:
                engine.publish(of_model, WeightsName.of(FROZEN, key) if model.lora else None)

    def fused_attention(self) -> dict[str, bool]:
        """Says, for each kind of attention, whether every model uses a fused kernel for it."""
        of_models = [model.fused_attention() for model in self.values()]
        return {part: all(fused[part] for fused in of_models) for part in of_models[0]}
