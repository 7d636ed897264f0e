"""A team with its weights, ready to answer, be evaluated or be exported."""

import html
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ml_collections import ConfigDict

from jaxagents.config.overrides import flatten, with_defaults
from jaxagents.config.recipes import Recipe, build_config, names_recipe, plain
from jaxagents.config.roles import FROZEN, kind_of, model_names, model_of, own_models, roles_of
from jaxagents.config.unused import refuse_unused_servers
from jaxagents.data.seen import SeenQuestions
from jaxagents.models.decoder import Params
from jaxagents.models.families import has_vision
from jaxagents.models.weights import save_adapter
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.runner import Rollout, roll_out
from jaxagents.runs.checkpoints import Damaged
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.references import Reference
from jaxagents.runs.report.page import render
from jaxagents.runs.scores import Evaluation
from jaxagents.runs.stored_config import differences
from jaxagents.support.files import building, read_lines
from jaxagents.support.hub import read_json
from jaxagents.support.progress import say
from jaxagents.support.secrets import masking_errors
from jaxagents.training.corpora import Corpora
from jaxagents.training.data_checks import check_sets, refuse_unused_metric
from jaxagents.training.datasets import Dataset, read_datasets, refuse_tasks_in_memory
from jaxagents.training.evaluation import Evaluator, greedy
from jaxagents.training.export import export_model, new_folder, weights_of
from jaxagents.training.model import Model, Models, find_models
from jaxagents.training.questions import seen_at_the_start, seen_by_run
from jaxagents.training.stored_weights import StoredWeights
from jaxagents.training.team_spec import TeamSpec
from jaxagents.training.warm_start import starting_weights
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Episode, Reward, Task

if TYPE_CHECKING:
    from jaxagents.training.serving import Service

T = TypeVar("T")


class TrainedTeam:
    """What `train` and `load` return. Weights are read when first needed, and only once."""

    def __init__(
        self,
        config: ConfigDict,
        folder: RunFolder | None,
        step: int | str | None,
        given: Collection[str] | None = None,
    ) -> None:
        """With no `step` it takes the latest. With `given`, only those keys are vouched for."""
        self.config = config
        self.step = folder.step(step) if folder else 0
        self._folder, self._follows, self._given = folder, step is None, given
        self._corpora = Corpora(config)
        self._overridden: set[str] = set()

    def ask(self, question: str | Task) -> Any:
        """What the team's function returns for one question."""
        (episode,) = self.run([question])
        if episode.status != "done":
            raise UserError(f"The team did not finish: {episode.error}")
        return episode.result

    @masking_errors()
    def run(self, questions: Sequence[str | Task]) -> list[Episode]:
        """Runs the team on many questions together. Replies are greedy, unless `eval.sample`.

        The episodes are not scored, so their `reward` is None. `evaluate` scores tasks.
        """
        if isinstance(questions, str):
            raise UserError("`run` takes a list of questions. For one, use `ask`.")
        tasks = [Task(q) if isinstance(q, str) else q for q in questions]
        _, rollout_config = self._unscored(tasks)
        rollouts = [Rollout(task, (self.config.seed, "ask", n)) for n, task in enumerate(tasks)]
        trees = roll_out(rollout_config, self._sampler, rollouts)
        return [replace(tree.episodes[0], reward=cast(Reward, None)) for tree in trees]

    @masking_errors()
    def evaluate(self, data: Any = None) -> list[dict[str, Any]]:
        """A summary for each data set, as `jaxagents eval` prints it. By default, `data.eval`."""
        return [done.summary for done in self._evaluations(data)]

    def export(
        self, folder: str | PathLike, *, role: str | None = None, adapter: bool = False
    ) -> None:
        """Writes the weights as a Hugging Face model folder, with any adapter merged.

        Args:
            folder: A new or empty folder.
            role: Whose weights, if roles have weights of their own. `policy` is the shared one.
            adapter: Writes just the LoRA adapter, as peft loads it.
        """
        path, name = new_folder(folder), weights_of(self.config, role)
        model = self._models.of(name)
        if not adapter:
            export_model(
                model, self._read(lambda stored: stored.whole(name)), path, self._trained_on()
            )
            return
        if not model.lora or kind_of(name) == FROZEN:
            raise UserError("These weights have no adapter. A run has them if lora.rank is set.")
        own = model_names(self.config)[model.key]
        base = None if self.config.warm_start.steps or Reference.of(own).is_run() else own
        if base is None:
            say("The adapter goes on the run's starting model, which an export of step 0 writes.")
        weights = self._read(lambda stored: stored.trained(name))
        with building(path) as draft:
            # The export of step 0 is a text model, whatever else the original held.
            vision = base is not None and has_vision(read_json(model.folder / "config.json"))
            if vision:
                say(f"The adapter goes on {base} as AutoModelForImageTextToText loads it.")
            save_adapter(weights, model.arch, draft, base, vision)

    def _unscored(self, tasks: Sequence[Task]) -> tuple[RolloutConfig, RolloutConfig]:
        """With the roles' own temperatures, and with those that the whole team answers with."""
        corpus = self._corpora.for_sets([Dataset("the questions", tasks)], held_out_too=True)
        own = self._team.rollout_config(self._models.chats, scored=False)
        own = replace(own, open_search=corpus.open)
        return own, own if self.config.eval.sample else greedy(own)

    def _service(self) -> "Service":
        from jaxagents.training.serving import Service

        assert self._folder
        names = {name for line in read_lines(self._folder.metrics) for name in line}
        called = (re.fullmatch("roles/(.+)/reply_tokens", name) for name in names)
        roles = {
            *self.config.roles,
            *self.config.branching.roles,
            *(one[1] for one in called if one),
        }
        return Service(*self._unscored([]), self._sampler, roles)

    def _repr_html_(self) -> str | None:
        """In a notebook, a trained team shows its run's report."""
        if self._folder is None:
            return None
        self._folder.fetch_logs()
        page = html.escape(render(self._folder.path))
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def _evaluations(self, data: Any) -> Iterator[Evaluation]:
        sources = self.config.data.eval if data is None else data
        refuse_tasks_in_memory("data.eval", sources)
        sets = read_datasets(
            with_defaults({"data.eval": sources})["data"]["eval"], self.config, held_out=True
        )
        if not sets:
            raise UserError("There is no data to evaluate on.")
        # The checks import the reward, so they come after the team, which needs trust.
        folder, team = self._folder, self._team
        team.check_reward()
        check_sets(self.config, [], sets)
        if not folder or any(key.endswith("reward_options.metric") for key in self._overridden):
            refuse_unused_metric(self.config, [], sets)
        trained_on = self._trained_on()
        evaluator = Evaluator(self.config, team, self._models.chats, self._corpora, trained_on)
        engine, history = self._sampler, folder.history(self.step) if folder else None
        for one in sets:
            done = evaluator.evaluate(engine, evaluator.held_out(one), history)
            yield replace(done, summary={"step": self.step, **done.summary})

    def _trained_on(self) -> SeenQuestions:
        return seen_by_run(self._folder) if self._folder else seen_at_the_start(self.config)

    @cached_property
    def _team(self) -> TeamSpec:
        if self._folder is None:
            return TeamSpec(self.config)
        changed = differences(self._folder.stored()["config"], self.config)
        for key in changed.keys() & self._overridden & {"model.name", "lora.rank", "lora.targets"}:
            raise UserError(
                f"The run's weights are those of {key}={changed[key][0]!r}, so that cannot be "
                "changed. To score another model, give `eval` a recipe in place of the run."
            )
        if self._given is not None:
            self._folder.refuse_untrusted(self.config, self._given, training=False)
        return TeamSpec(self.config, self._folder.inputs())

    @cached_property
    def _models(self) -> Models:
        if self._folder is None:
            return Models(find_models(self.config), self.config)
        self._refuse_other_models(self._folder.config())
        return Models(self._folder.checked_models(self.config), self.config)

    def _refuse_other_models(self, stored: ConfigDict) -> None:
        before, names = model_names(stored), model_names(self.config)
        for role in own_models(self.config):
            key = model_of(roles_of(self.config)[1][role].weights)
            if key and os.path.abspath(before.get(key, "")) != os.path.abspath(names[key]):
                raise UserError(
                    f"The run did not store {names[key]} for roles.{role}.model. To score other "
                    "models, give `eval` a recipe in place of the run."
                )

    @cached_property
    def _sampler(self) -> Engine:
        return self._read(lambda stored: stored.publish_to(self._models.sampler()))

    def _read(self, use: Callable[[StoredWeights], T]) -> T:
        """A run that is still training may prune the latest checkpoint while it is read."""
        models, folder = self._models, self._folder

        def untrained(model: Model) -> Params:
            return starting_weights(model, self._team.rollout_config(models.chats))

        while True:
            try:
                result = use(StoredWeights(models, folder or untrained, self.step))
                self._follows = False
                return result
            except Damaged:
                if not (folder and self._follows) or self.step in folder.checkpoints.steps():
                    raise
                if (latest := folder.step(None)) < self.step:
                    raise
                self.step = latest


@masking_errors()
def load(
    workdir: str | PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    step: int | str | None = None,
    trust: bool = False,
) -> TrainedTeam:
    """A run's team at `step`, by default its latest checkpoint. Step 0 is the starting model,
    and "best" the best on the first evaluation set.

    Unless you trained the run with those settings, it needs `trust` to run the code, or to reach
    the servers, that it names.
    """
    folder = RunFolder(fspath(workdir))
    config, given = folder.config(overrides), dict(flatten(plain(overrides or {})))
    refuse_unused_servers(config, given)
    team = TrainedTeam(config, folder, step, None if trust else given)
    team._overridden = set(given)
    return team


def run_or_recipe(
    source: Recipe, overrides: Mapping[str, Any], step: int | str | None, trust: bool
) -> TrainedTeam:
    """A run's team, or a recipe's untrained one."""
    if isinstance(source, str | PathLike) and (
        os.path.isdir(source) or not names_recipe(fspath(source))
    ):
        return load(source, overrides, step=step, trust=trust)
    if step:
        raise UserError("An untrained recipe has only step 0.")
    team = TrainedTeam(build_config(source, overrides), None, 0)
    refuse_unused_servers(team.config, overrides)
    return team
