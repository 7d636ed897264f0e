"""`TrainedTeam`: a team with its weights, ready to answer, be evaluated or be exported."""

import html
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from typing import Any, TypeVar, cast

from jaxagents.assembly.builder import build
from jaxagents.assembly.data_checks import check_sets, refuse_unused_metric
from jaxagents.assembly.datasets import Dataset, read_named_sets
from jaxagents.assembly.models import Model, Models
from jaxagents.assembly.questions import seen_at_the_start, seen_by_run
from jaxagents.assembly.setup import Setup
from jaxagents.assembly.stored_weights import StoredWeights
from jaxagents.config.roles import FROZEN, model_names, own_models, roles_of
from jaxagents.data.seen import SeenQuestions
from jaxagents.inference.evaluation import Evaluator, greedy
from jaxagents.inference.export import export_model, new_folder, weights_of
from jaxagents.models.checkpoints.saving import save_adapter
from jaxagents.models.decoder import Params
from jaxagents.models.families import has_vision
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.runner import Rollout, roll_out
from jaxagents.runs.checkpoints import Damaged
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.logs.scores import Evaluation
from jaxagents.runs.references import Reference
from jaxagents.runs.report.page import render
from jaxagents.runs.stored_config import differences
from jaxagents.support.files import building
from jaxagents.support.hub import read_json
from jaxagents.support.progress import say
from jaxagents.support.secrets import masking_errors
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Episode, Reward, Task

T = TypeVar("T")


class TrainedTeam:
    """Holds a team with fixed weights. `train` and `load` return one.

    Its weights are read when they are first needed, and only once. In a notebook it shows its
    run's report.

    Attributes:
        config: The run's config, with any overrides.
        step: The step whose weights it has.

    Example:
        team = jaxagents.load("runs/demo")
        print(team.ask("Who is the master of Bila?"))
        print(team.evaluate())
        team.export("my-model")
    """

    def __init__(
        self,
        setup: Setup,
        folder: RunFolder | None = None,
        step: int | str | None = None,
        overridden: Collection[str] = (),
        trust: bool = True,
        untrained: Callable[[Models, Model], Params] | None = None,
    ) -> None:
        """Opens a run's `folder` at `step`, by default the latest.

        Without `trust`, only the `overridden` keys may name code that the user has not trained the
        run with. A recipe has no folder, and `untrained` gives its models' starting weights.
        """
        self.config, self.folder = setup.config, folder
        self.step = folder.step(step) if folder else 0
        self._setup, self._overridden, self._trust = setup, set(overridden), trust
        self._untrained, self._follows_latest = untrained, step is None

    def ask(self, question: str | Task) -> Any:
        """Returns what the team's function returns for one question."""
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
        rollout_config = self.rollout_config(tasks)
        rollouts = [Rollout(task, (self.config.seed, "ask", n)) for n, task in enumerate(tasks)]
        trees = roll_out(rollout_config, self.engine, rollouts)
        return [replace(tree.episodes[0], reward=cast(Reward, None)) for tree in trees]

    @masking_errors()
    def evaluate(self, data: Any = None) -> list[dict[str, Any]]:
        """Returns a summary for each set, as `jaxagents eval` prints it.

        `data` is a source, a list of sources or a list of `Task`. By default it is `data.eval`.
        """
        return [evaluation.summary for evaluation in self.evaluations(data)]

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
        model = self.models.of(name)
        if not adapter:
            export_model(model, self.read(lambda stored: stored.whole(name)), path, self._seen())
            return
        if not model.lora or name.kind == FROZEN:
            raise UserError("These weights have no adapter. A run has them if lora.rank is set.")
        source = model_names(self.config)[model.key]
        base = None if self.config.warm_start.steps or Reference.of(source).is_run() else source
        if base is None:
            say("The adapter goes on the run's starting model, which an export of step 0 writes.")
        weights = self.read(lambda stored: stored.trained(name))
        with building(path) as draft:
            # The export of step 0 is a text model, whatever else the original held.
            vision = base is not None and has_vision(read_json(model.folder / "config.json"))
            if vision:
                say(f"The adapter goes on {base} as AutoModelForImageTextToText loads it.")
            save_adapter(weights, model.arch, draft, base, vision)

    def _repr_html_(self) -> str | None:
        if self.folder is None:
            return None
        self.folder.fetch_logs()
        page = html.escape(render(self.folder.path))
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    # The commands and `diagnose` use what follows. It is no part of the public API.

    def rollout_config(self, tasks: Sequence[Task] = (), whole_team: bool = True) -> RolloutConfig:
        """Returns how unscored episodes run. A role that is asked alone keeps its temperature."""
        setup = self.setup
        corpus = setup.corpora.for_sets([Dataset("the questions", tasks)], held_out_too=True)
        config = setup.team.rollout_config(self.models.chats, scored=False)
        config = replace(config, open_search=corpus.open)
        return greedy(config) if whole_team and not self.config.eval.sample else config

    def evaluations(self, data: Any) -> Iterator[Evaluation]:
        """Yields each set's evaluation, with its items and its trees."""
        folder, setup = self.folder, self.setup  # The team's code may give the tasks.
        if not (sets := read_named_sets("data.eval", data, self.config)):
            raise UserError("There is no data to evaluate on.")
        setup.team.check_reward()
        check_sets(self.config, [], sets)
        if not folder or any(key.endswith("reward_options.metric") for key in self._overridden):
            refuse_unused_metric(self.config, [], sets)
        evaluator = Evaluator(setup, self.models, self._seen())
        engine, history = self.engine, folder.history(self.step) if folder else None
        for dataset in sets:
            evaluation = evaluator.evaluate(engine, evaluator.held_out(dataset), history)
            yield replace(evaluation, summary={"step": self.step, **evaluation.summary})

    def _seen(self) -> SeenQuestions:
        return seen_by_run(self.folder) if self.folder else seen_at_the_start(self.config)

    @cached_property
    def setup(self) -> Setup:
        """Returns the setup, once it is known that its code may be run."""
        if self.folder is None:
            return self._setup
        changed = differences(self.folder.stored()["config"], self.config)
        for key in changed.keys() & self._overridden & {"model.name", "lora.rank", "lora.targets"}:
            raise UserError(
                f"The run's weights are those of {key}={changed[key][0]!r}, so that cannot be "
                "changed. To score another model, give `eval` a recipe in place of the run."
            )
        if not self._trust:
            self.folder.refuse_untrusted(self.config, self._overridden, training=False)
        return self._setup

    @cached_property
    def models(self) -> Models:
        """Returns the team's models. Making them runs none of the run's code."""
        if self.folder:
            stored, names = model_names(self.folder.config()), model_names(self.config)
            for role in own_models(self.config):
                key = roles_of(self.config)[1][role].weights.model
                if key and os.path.abspath(stored.get(key, "")) != os.path.abspath(names[key]):
                    raise UserError(
                        f"The run did not store {names[key]} for roles.{role}.model. To score "
                        "other models, give `eval` a recipe in place of the run."
                    )
        return build(self._setup, self.folder, trains=False).models

    @cached_property
    def engine(self) -> Engine:
        """Returns a sampler that has the team's weights."""
        return self.read(lambda stored: stored.publish_to(self.models.sampler()))

    def read(self, use: Callable[[StoredWeights], T]) -> T:
        """Returns what `use` makes of the weights.

        A run that is still training may prune its latest checkpoint while that is read. If no step
        was asked for, the team then moves on to the new latest one.
        """
        models, folder = self.models, self.folder
        source = folder or partial(cast(Callable, self._untrained), models)
        while True:
            try:
                result = use(StoredWeights(models, source, self.step))
                self._follows_latest = False
                return result
            except Damaged:
                if not (folder and self._follows_latest) or self.step in folder.checkpoints.steps():
                    raise
                if (latest := folder.step(None)) < self.step:
                    raise
                self.step = latest
