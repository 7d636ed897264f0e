"""A team with its weights, ready to answer, be evaluated or be exported."""

import html
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike, fspath
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.overrides import with_defaults
from jaxagents.config.roles import FROZEN
from jaxagents.models.decoder import Params
from jaxagents.models.weights import save_adapter
from jaxagents.rollout.runner import Rollout, roll_out
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.report.page import render
from jaxagents.runs.scores import Evaluation
from jaxagents.sampling.sampler import Sampler
from jaxagents.support.files import building
from jaxagents.support.progress import say
from jaxagents.training.corpora import Corpora
from jaxagents.training.datasets import Dataset, read_datasets
from jaxagents.training.evaluation import evaluate, greedy
from jaxagents.training.export import export_model, new_folder, weights_of
from jaxagents.training.model import Model, find_model
from jaxagents.training.stored_weights import StoredWeights
from jaxagents.training.team_spec import TeamSpec
from jaxagents.training.warm_start import starting_weights
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Episode, Task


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
        rollout_config = self._team.rollout_config(self._model.chat, scored=False)
        rollout_config = replace(rollout_config, open_search=corpus.open)
        rollout_config = rollout_config if self.config.eval.sample else greedy(rollout_config)
        rollouts = [Rollout(task, (self.config.seed, "ask", n)) for n, task in enumerate(tasks)]
        return [tree.episodes[0] for tree in roll_out(rollout_config, self._sampler, rollouts)]

    def evaluate(self, data: Any = None) -> list[dict[str, Any]]:
        """A summary for each data set, as `jaxagents eval` prints it. By default, `data.eval`."""
        return [done.summary for done in self._evaluations(data)]

    def export(
        self, folder: str | PathLike, *, role: str | None = None, adapter: bool = False
    ) -> None:
        """Writes the weights as a Hugging Face model folder, with any adapter merged.

        Args:
            folder: A new or empty folder.
            role: Whose weights, if roles have adapters of their own. `policy` is the shared one.
            adapter: Writes just the LoRA adapter, as peft loads it.
        """
        path, name = new_folder(folder), weights_of(self.config, role)
        if not adapter:
            export_model(self._model, self._stored.whole(name), path)
            return
        if not self._model.lora or name == FROZEN:
            raise UserError("These weights have no adapter. A run has them if lora.rank is set.")
        base = None if self.config.warm_start.steps else self.config.model.name
        if base is None:
            say("The adapter goes on the warm-started model, which an export of step 0 writes.")
        with building(path) as draft:
            save_adapter(self._stored.trained(name), self._model.arch, draft, base)

    def _repr_html_(self) -> str | None:
        """In a notebook, a trained team shows its run's report."""
        if self._folder is None:
            return None
        self._folder.fetch_logs()
        page = html.escape(render([self._folder.path]))
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def _evaluations(self, data: Any) -> Iterator[Evaluation]:
        sources = self.config.data.eval if data is None else data
        sets = read_datasets(with_defaults({"data.eval": sources})["data"]["eval"], self.config)
        if not sets:
            raise UserError("There is no data to evaluate on.")
        rollout_config = self._team.rollout_config(self._model.chat)
        for one in sets:
            done = evaluate(rollout_config, self._sampler, one, self._corpora, self.config)
            yield replace(done, summary={"step": self.step, **done.summary})

    @cached_property
    def _team(self) -> TeamSpec:
        return TeamSpec(self.config)

    @cached_property
    def _model(self) -> Model:
        folder = self._folder.model if self._folder else find_model(self.config.model.name)
        return Model(folder, self.config)

    @cached_property
    def _stored(self) -> StoredWeights:
        model = self._model

        def untrained() -> Params:
            return starting_weights(model, self._team.rollout_config(model.chat))

        return StoredWeights(model, self._folder or untrained, self.step)

    @cached_property
    def _sampler(self) -> Sampler:
        return self._stored.sampler()


def load(
    workdir: str | PathLike, overrides: Mapping[str, Any] | None = None, *, step: int | None = None
) -> TrainedTeam:
    """A run's team at `step`, by default its latest checkpoint. Step 0 is the starting model.

    This imports the team that the run's config names, so load only runs that you trust.
    """
    folder = RunFolder(fspath(workdir))
    return TrainedTeam(folder.config(overrides), folder, folder.step(step))
