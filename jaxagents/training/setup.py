"""All that a config names but its model: the team, the method and the data."""

from dataclasses import replace
from functools import cached_property

from ml_collections import ConfigDict

from jaxagents.config.functions import resolve
from jaxagents.config.overrides import holds_function
from jaxagents.config.roles import learning_rates
from jaxagents.data.mixing import Curriculum, TaskStream
from jaxagents.data.seen import SeenQuestions
from jaxagents.distributed import hosts
from jaxagents.rollout.config import RolloutConfig
from jaxagents.runs.inputs import Inputs
from jaxagents.training.corpora import Corpora
from jaxagents.training.data_checks import check_sets
from jaxagents.training.datasets import Dataset, read_datasets
from jaxagents.training.evaluation import Evaluator
from jaxagents.training.method import Method
from jaxagents.training.model import Models
from jaxagents.training.questions import seen_at_the_start
from jaxagents.training.team_spec import TeamSpec
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task


class Setup:
    """It checks the functions at once, and reads the data when it is first needed."""

    def __init__(
        self, config: ConfigDict, corpora: Corpora | None = None, stored: Inputs | None = None
    ) -> None:
        self.config, self.team, self.method = config, TeamSpec(config, stored), Method(config)
        self.team.check_reward()
        self.learning_rates = learning_rates(config)
        if config.steps and not self.learning_rates:
            raise UserError("No role is trained, so there is nothing to take steps for.")
        self.corpora = corpora or Corpora(config)
        self._shares_data = corpora is not None
        self._streams: dict[int, TaskStream] = {}

    @cached_property
    def training(self) -> list[Dataset]:
        return read_datasets(self.config.data.train, self.config)

    @cached_property
    def held_out(self) -> list[Dataset]:
        return read_datasets(self.config.data.eval, self.config, held_out=True)

    def tasks(self, step: int, refill: int = 0) -> list[Task]:
        """Each round of a refill has a stream of its own, so no step depends on an earlier one."""
        return self._stream(refill).batch(step - 1, self.config.rollout.tasks)

    def _stream(self, refill: int) -> TaskStream:
        if not self.training:
            raise UserError("There is no training data. Set data.train.")
        if refill not in self._streams:
            sets, weights = [data.tasks for data in self.training], self.config.data.weights
            seed = self.config.seed + (refill << 32)
            if holds_function("data.weights", weights):
                self._streams[refill] = Curriculum(sets, resolve("data.weights", weights), seed)
            else:
                self._streams[refill] = TaskStream(sets, weights or None, seed)
        return self._streams[refill]

    @cached_property
    def training_questions(self) -> SeenQuestions:
        return SeenQuestions.of_tasks(task for data in self.training for task in data.tasks)

    @cached_property
    def questions(self) -> SeenQuestions:
        """All that the weights of a new run will have seen, which no held-out score may count."""
        return self.training_questions | seen_at_the_start(self.config)

    def check_data(self) -> None:
        self._stream(0)
        check_sets(self.config, self.training, self.held_out, quiet=self._shares_data)

    def evaluator(self, models: Models, seen: SeenQuestions | None = None) -> Evaluator:
        """`seen` is for a resumed run, which has stored what its weights have seen."""
        samplers = hosts.of(models.main.sampler_mesh)
        return Evaluator(
            self.config, self.team, models.chats, self.corpora, seen or self.questions, samplers
        )

    def training_rollouts(self, models: Models) -> RolloutConfig:
        corpus = self.corpora.for_sets(self.training)
        return replace(
            self.team.rollout_config(models.chats, training=True), open_search=corpus.open
        )
