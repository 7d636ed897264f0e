"""All that a config names but its model: the team, the method and the data."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ml_collections import ConfigDict

from jaxagents.config.roles import trained_weights
from jaxagents.data.mixing import TaskStream, overlap
from jaxagents.rollout.config import RolloutConfig
from jaxagents.support.progress import say
from jaxagents.text.chat import Chat
from jaxagents.training.corpora import Corpora
from jaxagents.training.datasets import Dataset, read_datasets
from jaxagents.training.method import Method
from jaxagents.training.team_spec import TeamSpec
from jaxagents.types.errors import UserError


class Setup:
    """It checks the functions at once, and reads the data when it is first needed."""

    def __init__(self, config: ConfigDict, corpora: Corpora | None = None) -> None:
        self.config, self.team, self.method = config, TeamSpec(config), Method(config)
        self.team.check_reward()
        if config.steps and not trained_weights(config):
            raise UserError("No role is trained, so there is nothing to take steps for.")
        self.corpora = corpora or Corpora(config)

    @cached_property
    def training(self) -> list[Dataset]:
        return read_datasets(self.config.data.train, self.config)

    @cached_property
    def held_out(self) -> list[Dataset]:
        return read_datasets(self.config.data.eval, self.config)

    @cached_property
    def tasks(self) -> TaskStream:
        if not self.training:
            raise UserError("There is no training data. Set data.train.")
        sets = [data.tasks for data in self.training]
        return TaskStream(sets, self.config.data.weights or None, self.config.seed)

    def check_data(self) -> None:
        _ = self.tasks
        _warn_of_overlap(self.training, self.held_out)

    def training_rollouts(self, chat: Chat) -> RolloutConfig:
        corpus = self.corpora.for_sets(self.training)
        return replace(self.team.rollout_config(chat, training=True), open_search=corpus.open)


def _warn_of_overlap(training: Sequence[Dataset], held_out: Sequence[Dataset]) -> None:
    seen = [task for data in training for task in data.tasks]
    for data in held_out:
        if leaked := overlap(seen, data.tasks):
            say(f"Warning: {len(leaked)} questions of {data.name} also occur in the training data.")
