"""A team with its weights, ready to answer, be evaluated or be exported."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.overrides import with_defaults
from jaxagents.errors import UserError
from jaxagents.model.decoder import Params
from jaxagents.rollout.growing import Seed, grow
from jaxagents.rollout.setting import FROZEN, POLICY
from jaxagents.run.datasets import Corpora, Dataset, read_datasets
from jaxagents.run.evaluation import Evaluation, evaluate, greedy
from jaxagents.run.folder import RunFolder
from jaxagents.run.method import Players, uses_frozen_weights
from jaxagents.run.models import Model, find_model
from jaxagents.run.warm_start import starting_weights
from jaxagents.sampling.sampler import Sampler
from jaxagents.tree import Episode, Task


class TrainedTeam:
    """What `train` and `load` return. Weights are read when first needed, and only once."""

    def __init__(self, config: ConfigDict, folder: RunFolder | None, step: int) -> None:
        self.config = config
        self.step = step
        self._folder = folder
        self._corpora = Corpora(config)

    def ask(self, question: str | Task) -> Any:
        """What the team's function returns for one question."""
        (episode,) = self.run([question])
        if episode.status != "done":
            raise UserError(f"The team did not finish: {episode.error}")
        return episode.result

    def run(self, questions: Sequence[str | Task]) -> list[Episode]:
        """Runs the team on many questions together. Replies are greedy, unless `eval.sample`."""
        if isinstance(questions, str):
            raise UserError("`run` takes a list of questions. For one, use `ask`.")
        tasks = [Task(q) if isinstance(q, str) else q for q in questions]
        corpus = self._corpora.for_sets([Dataset("the questions", tasks)])
        setting = self._players.setting(self._model.chat, scored=False)
        setting = replace(setting, open_search=corpus.open)
        setting = setting if self.config.eval.sample else greedy(setting)
        seeds = [Seed(task, (self.config.seed, "ask", n)) for n, task in enumerate(tasks)]
        return [tree.episodes[0] for tree in grow(setting, self._sampler, seeds)]

    def evaluate(self, data: Any = None) -> list[dict[str, Any]]:
        """A summary for each data set, as `jaxagents eval` prints it. By default, `data.eval`."""
        return [done.summary for done in self._evaluations(data)]

    def export(self, folder: str | PathLike) -> None:
        """Writes the weights as a Hugging Face model folder."""
        self._model.export(self._weights(self.step), Path(folder).expanduser())

    def _evaluations(self, data: Any) -> Iterator[Evaluation]:
        sources = self.config.data.eval if data is None else data
        sets = read_datasets(with_defaults({"data.eval": sources})["data"]["eval"], self.config)
        if not sets:
            raise UserError("There is no data to evaluate on.")
        setting = self._players.setting(self._model.chat)
        for one in sets:
            done = evaluate(setting, self._sampler, one, self._corpora, self.config)
            yield replace(done, summary={"step": self.step, **done.summary})

    @cached_property
    def _players(self) -> Players:
        return Players(self.config)

    @cached_property
    def _model(self) -> Model:
        folder = self._folder.model if self._folder else find_model(self.config.model.name)
        return Model(folder, self.config)

    def _weights(self, step: int) -> Params:
        model = self._model
        if self._folder is None:
            return starting_weights(model, self._players.setting(model.chat), self.config)
        return self._folder.checkpoints.weights(step, model.learner().programs.state_layout.params)

    @cached_property
    def _sampler(self) -> Sampler:
        sampler = self._model.sampler()
        sampler.publish(POLICY, self._weights(self.step))
        if uses_frozen_weights(self.config):
            sampler.publish(FROZEN, self._weights(0))
        return sampler
