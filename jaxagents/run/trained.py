"""A team with its weights, ready to answer, be evaluated or be exported."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.overrides import with_defaults
from jaxagents.errors import UserError, unknown
from jaxagents.files import building, local_path
from jaxagents.model.decoder import Params
from jaxagents.model.weights import save_adapter
from jaxagents.progress import say
from jaxagents.report.page import render
from jaxagents.rollout.growing import Seed, grow
from jaxagents.rollout.setting import ENDPOINT, FROZEN, POLICY
from jaxagents.run.datasets import Corpora, Dataset, read_datasets
from jaxagents.run.evaluation import Evaluation, evaluate, greedy
from jaxagents.run.export import export_model, refuse_used
from jaxagents.run.folder import RunFolder
from jaxagents.run.models import Model, find_model
from jaxagents.run.players import Players
from jaxagents.run.roles import roles_of, trained_weights
from jaxagents.run.stored_weights import StoredWeights
from jaxagents.run.warm_start import starting_weights
from jaxagents.sampling.sampler import Sampler
from jaxagents.tree import Episode, Task

_SHARED = (POLICY, FROZEN, ENDPOINT)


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

    def export(
        self, folder: str | PathLike, *, role: str | None = None, adapter: bool = False
    ) -> None:
        """Writes the weights as a Hugging Face model folder, with any adapter merged.

        Args:
            folder: A new or empty folder.
            role: Whose weights, if roles have adapters of their own. `policy` is the shared one.
            adapter: Writes just the LoRA adapter, as peft loads it.
        """
        path, name = local_path(folder, "An export"), self._weights_of(role)
        refuse_used(path)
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

    def _weights_of(self, role: str | None) -> str:
        named, trained = roles_of(self.config)[1], trained_weights(self.config)
        if role is None and len(trained) > 1:
            own = [name for name, one in named.items() if one.weights not in _SHARED]
            raise UserError(f"The roles {own} have adapters of their own. Name a role to export.")
        if role is None:
            return trained[0] if trained else FROZEN
        # Were it not a known role, a misspelt name would export another role's weights.
        if role not in (*named, POLICY):
            raise unknown("role", role, (*named, POLICY))
        if (weights := named[role].weights if role in named else POLICY) == ENDPOINT:
            raise UserError(f"{role!r} runs on an endpoint, so its weights are not here.")
        return weights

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

    @cached_property
    def _stored(self) -> StoredWeights:
        model = self._model

        def untrained() -> Params:
            return starting_weights(model, self._players.setting(model.chat), self.config)

        return StoredWeights(model, self._folder or untrained, self.step)

    @cached_property
    def _sampler(self) -> Sampler:
        return self._stored.sampler()
