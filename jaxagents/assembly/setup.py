"""All that a config names except its models: the team, the method and the data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from ml_collections import ConfigDict

from jaxagents.assembly.corpora import Corpora
from jaxagents.assembly.datasets import Dataset, read_datasets
from jaxagents.assembly.method import Method
from jaxagents.assembly.questions import seen_at_the_start
from jaxagents.assembly.team import TeamSpec
from jaxagents.config.functions import resolve
from jaxagents.config.overrides import holds_function
from jaxagents.config.roles import START, TEACHER
from jaxagents.data.mixing import Curriculum, TaskStream
from jaxagents.data.seen import SeenQuestions
from jaxagents.rollout.config import RolloutConfig
from jaxagents.runs.inputs import Inputs
from jaxagents.text.chat import Chat
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task


class Setup:
    """Holds a config, and the team, the method and the data that it names.

    Each part is made when it is first needed. So an export imports none of a run's code, and an
    evaluation reads none of its training data.

    Args:
        config: The config.
        stored: What a run has stored of its inputs, if the config is that of a run.
        corpora: Another setup's, if both search the same data.
    """

    def __init__(
        self, config: ConfigDict, stored: Inputs | None = None, corpora: Corpora | None = None
    ) -> None:
        self.config, self._stored = config, stored
        self.corpora = corpora or Corpora(config)
        self._streams: dict[int, TaskStream] = {}

    @cached_property
    def team(self) -> TeamSpec:
        """Returns the team, its tools and its reward."""
        return TeamSpec(self.config, self._stored)

    @cached_property
    def method(self) -> Method:
        """Returns the branching rule and the credit rules."""
        return Method(self.config)

    @property
    def needs_teacher(self) -> bool:
        """Says whether training needs a teacher other than the run's own starting weights."""
        return TEACHER in self.method.needs and self.config.teacher.source != START

    @cached_property
    def training(self) -> list[Dataset]:
        """Returns the sets of `data.train`."""
        return read_datasets(self.config.data.train, self.config)

    @cached_property
    def held_out(self) -> list[Dataset]:
        """Returns the sets of `data.eval`."""
        return read_datasets(self.config.data.eval, self.config, held_out=True)

    def tasks(self, step: int, refill: int = 0) -> list[Task]:
        """Returns the tasks of a step, or of one round of its refills."""
        return self.stream(refill).batch(step - 1, self.config.rollout.tasks)

    def stream(self, refill: int = 0) -> TaskStream:
        """Returns the order of tasks. Each refill has its own, so no step depends on another."""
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
        """Returns the questions of `data.train`."""
        return SeenQuestions.of_tasks(task for data in self.training for task in data.tasks)

    @cached_property
    def questions(self) -> SeenQuestions:
        """Returns all that a new run's weights will have seen, which no held-out score counts."""
        return self.training_questions | seen_at_the_start(self.config)

    def training_rollouts(
        self, chats: Mapping[str, Chat], sets: Sequence[Dataset] | None = None
    ) -> RolloutConfig:
        """Returns how episodes run in training, on the training data or on other `sets`."""
        corpus = self.corpora.for_sets(sets or self.training)
        return replace(self.team.rollout_config(chats, training=True), open_search=corpus.open)
