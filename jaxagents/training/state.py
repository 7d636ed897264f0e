"""`TrainerState`: all that changes as a run trains, and so all that a resume needs."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from jaxagents.assembly.models import Models
from jaxagents.config.roles import CRITIC, WeightsName, snapshot_sources, trained_weights
from jaxagents.learning.optimizer import TrainState
from jaxagents.models.decoder import Params

Weights = Mapping[WeightsName, Params]


@dataclass(frozen=True)
class TrainerState:
    """Holds a trainer's state between two steps.

    It has no random key and no place in the data, as both follow from the seed and the step. The
    starting weights never change, and are saved once, as step 0.

    Attributes:
        step: How many steps have been taken.
        trained: The weights and the optimizer's state of each policy, adapter and critic.
        snapshots: The opponent snapshots, which roles with `earlier` weights run on.
        lagged: With `rollout.lag`, what sampled before each of the last updates, oldest first.
        lowest_reward: The least that a finished episode earned, in the last step that had one.
        tokens: The prompt and reply tokens of all steps so far.
    """

    step: int
    trained: Mapping[WeightsName, TrainState] = field(repr=False)
    snapshots: Weights = field(default_factory=dict, repr=False)
    lagged: tuple[Weights, ...] = field(default=(), repr=False)
    lowest_reward: float | None = None
    tokens: int = 0

    @property
    def latest(self) -> Weights:
        """Returns the newest of the weights that roles sample from."""
        policies = {name: state.params for name, state in self.trained.items() if name != CRITIC}
        return {**policies, **self.snapshots}

    def weights_after(self, step: int) -> Weights:
        """Returns the weights that this or one of the `lagged` steps ended with."""
        return [*self.lagged, self.latest][step - self.step - 1]

    def with_snapshots(self, models: Models) -> "TrainerState":
        """Returns the state with new opponent snapshots, which are copies of the policies."""
        sources = snapshot_sources(models.config).items()
        copies = {name: models.of(of).frozen(self.trained[of].params) for name, of in sources}
        return replace(self, snapshots=copies)

    def with_lagged_copy(self, models: Models, count: int = 1) -> "TrainerState":
        """Returns the state with a copy of the latest weights as the newest `count` lagged ones.

        An update consumes the latest weights, which later steps may still have to sample from.
        """
        if not models.main.lag:
            return self
        copy = {name: models.of(name).frozen(params) for name, params in self.latest.items()}
        return replace(self, lagged=(*self.lagged, *[copy] * count)[-models.main.lag :])


def state_layout(models: Models, has_critic: bool) -> TrainerState:
    """Returns a state that has each array's shape, type and sharding in place of the array."""
    names = [*trained_weights(models.config), *([CRITIC] if has_critic else [])]
    trained = {name: models.of(name).programs(name == CRITIC).state_layout for name in names}

    def in_compute_type(weights: Weights) -> Weights:
        return jax.tree.map(lambda leaf: leaf.update(dtype=models.main.dtype), weights)

    sources = snapshot_sources(models.config).items()
    state = TrainerState(0, trained, in_compute_type({n: trained[of].params for n, of in sources}))
    return replace(state, lagged=(in_compute_type(state.latest),) * models.main.lag)


def initial_state(models: Models, has_critic: bool, starts: Mapping[str, Params]) -> TrainerState:
    """Returns the state at step 0. Without LoRA, it takes over the buffers of `starts`."""
    layout = state_layout(models, has_critic)
    if not models.main.learns:
        return layout
    trained = {}
    for name in layout.trained:
        programs, params = models.of(name).programs(name == CRITIC), starts[name.model]
        if models.main.lora or name == CRITIC:
            seed = np.array([models.config.seed % 2**32, zlib.crc32(name.encode())], np.uint32)
            params = programs.start(params, seed)
        trained[name] = TrainState(params, programs.init(params))
    state = TrainerState(0, trained).with_snapshots(models)
    return state.with_lagged_copy(models, count=models.main.lag)
