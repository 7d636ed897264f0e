"""One training step, in stages: roll out, annotate, credit, update, publish."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any

import jax

from jaxagents.assembly.builder import build, check_for_training
from jaxagents.assembly.models import Models
from jaxagents.assembly.setup import Setup
from jaxagents.assembly.teacher import Score
from jaxagents.config.recipes import Recipe, build_config
from jaxagents.config.roles import (
    CRITIC,
    FROZEN,
    TEACHER,
    WeightsName,
    learning_rates,
    samples_from_start,
)
from jaxagents.credit.assignment import as_credits
from jaxagents.credit.rules import Batch, Credit, Credits
from jaxagents.credit.table import Target, value_table
from jaxagents.data.seen import SeenQuestions
from jaxagents.distributed import hosts
from jaxagents.distributed.exchange import exchange_credits
from jaxagents.inference.evaluation import Evaluator
from jaxagents.inference.export import export_model, new_folder, weights_of
from jaxagents.learning.learner import Reference
from jaxagents.learning.optimizer import rate_schedule
from jaxagents.learning.prepared import UpdateStats
from jaxagents.models.decoder import Params
from jaxagents.models.lora import merged, overlay
from jaxagents.runs.logs.scores import History
from jaxagents.training import critic
from jaxagents.training.annotation import with_teacher, with_values
from jaxagents.training.fixed_weights import FixedWeights
from jaxagents.training.health import Health
from jaxagents.training.metrics import rollout_metrics, update_metrics
from jaxagents.training.pipeline import Pipeline, check_engine
from jaxagents.training.rollouts import StepRollout, roll_out_step
from jaxagents.training.state import TrainerState, initial_state
from jaxagents.training.step_clock import StepClock
from jaxagents.training.warm_start import starting_weights
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call, Task, Tree


@dataclass(frozen=True)
class StepResult:
    """Holds the trees that this host learned from in a step, their credit, and the metrics."""

    trees: list[Tree]
    credits: dict[Call, Credit]
    metrics: dict[str, Any]


class Trainer:
    """Holds a team's weights, and takes training steps. It writes no files, unlike `train`.

    Make one with `Trainer.from_recipe`. `take_step` runs the five stages, which you can also call
    one by one, to read or change what passes between them. Only `take_step` also checks that the
    run can learn, and gathers all of the metrics.

    Attributes:
        config: The config that it was made from.
        step: How many steps it has taken.

    Example:
        trainer = jaxagents.Trainer.from_recipe("mhgpo:demo")
        trees = trainer.roll_out()
        batch = trainer.annotate(trees)
        credits = trainer.credit(batch)
        metrics = trainer.update(batch, credits)
        trainer.publish()
    """

    def __init__(
        self,
        setup: Setup,
        models: Models,
        starts: Mapping[str, Params],
        *,
        teacher: Score | None = None,
        state: TrainerState | None = None,
        engine: Engine | None = None,
    ) -> None:
        """Takes over `starts`, each model's weights at step 0. A resume also gives its `state`."""
        self.config, self._setup, self._models = setup.config, setup, models
        self.rollout_config = setup.training_rollouts(models.chats)
        self.state = state or initial_state(models, CRITIC in setup.method.needs, starts)
        self.learners = {n: models.of(n).learner(critic=n == CRITIC) for n in self.state.trained}
        self._fixed = FixedWeights(setup.method, models, self.learners, starts, teacher)
        self._health = Health(setup)
        self._tasks_by_hand = SeenQuestions()
        self._evaluations: list[dict[str, Any]] = []
        engine = engine or models.sampler()
        frozen = [key for key in starts if samples_from_start(setup.config, key)]
        if frozen:
            engine.publish({WeightsName.of(FROZEN, key): starts[key] for key in frozen})
        self.pipeline = Pipeline(models, engine)
        self.publish()

    @classmethod
    def from_recipe(
        cls,
        recipe: Recipe,
        overrides: Mapping[str, Any] | None = None,
        *,
        engine: Engine | None = None,
    ) -> "Trainer":
        """Returns a trainer at step 0, after any warm start. The arguments are as in `train`."""
        setup = Setup(build_config(recipe, overrides))
        check_engine(engine, setup.config.rollout.lag)
        if setup.needs_teacher and not setup.config.teacher.source:
            raise UserError("A Trainer trains no teacher. Train one, and set teacher.source.")
        check_for_training(setup, recipe, is_new=True)
        models, teacher = build(setup, trains=True)
        score = teacher.load() if teacher and models.main.learns else None
        starts = {key: starting_weights(setup, models, model) for key, model in models.items()}
        return cls(setup, models, starts, teacher=score, engine=engine)

    @property
    def step(self) -> int:
        """Returns how many steps have been taken."""
        return self.state.step

    def take_step(self, tasks: Sequence[Task] | None = None) -> StepResult:
        """Runs every stage in turn, on `tasks` or else on the next step's training tasks."""
        method, models = self._setup.method, self._models
        clock = StepClock(self.pipeline.idleness, list(self.learners.values()))
        with clock.phase("rollout"):
            rollout = self._roll_out(tasks)
        credits, learned = {}, {}
        if models.main.learns:
            with clock.phase("credit"):
                group_sizes: list[int] = []
                batch = replace(self.annotate(rollout.kept), on_compare=group_sizes.append)
                with clock.phase("learner_idle/credit"):
                    credits = self.credit(batch)
                    if any(rule.declared.reach == "tree" for rule in method.rules):
                        credits = exchange_credits(batch, credits, models.all_gather)
                    self._health.check_credit(rollout.trees, batch, credits, group_sizes)
            with clock.phase("update"):
                learned = self.update(batch, credits)
            self._health.check_update(learned)
        else:  # This host only samples, and gets the new weights when they are published.
            self.pipeline.free_next_engine(self.state)
            self.state = replace(self.state, step=self.step + 1)
        self.publish()
        metrics = self._metrics(rollout, credits, learned, clock)
        self.state = replace(self.state, tokens=self.state.tokens + metrics["tokens"])
        return StepResult([tree for tree in rollout.kept if tree.is_local], credits, metrics)

    def roll_out(self, tasks: Sequence[Task] | None = None) -> list[Tree]:
        """Returns scored trees, for `tasks` or else for the next step's training tasks.

        Judges and counterfactual replays need the engine, so they run here, beside the episodes.
        """
        return self._roll_out(tasks).kept

    def _roll_out(self, tasks: Sequence[Task] | None) -> StepRollout:
        if tasks is not None:
            if not (tasks and all(isinstance(task, Task) for task in tasks)):
                raise UserError("roll_out takes a list of jaxagents.Task.")
            self._tasks_by_hand |= SeenQuestions.of_tasks(tasks)
        rollout = roll_out_step(
            self._setup, self._models, self.pipeline, self.rollout_config, self.state, tasks
        )
        self._health.episodes.check(rollout.trees)
        self.state = replace(self.state, lowest_reward=rollout.lowest_reward)
        return rollout

    def annotate(self, trees: Sequence[Tree]) -> Batch:
        """Returns the batch that credit rules read, with any teacher's and critic's scores."""
        method, model, all_gather = self._setup.method, self._models.main, self._models.all_gather
        batch = method.batch(self.step + 1, trees)
        if model.backend.frees_early:
            self.pipeline.free_next_engine(self.state)
        if TEACHER in method.needs:
            batch = with_teacher(batch, method, self._fixed.teacher, all_gather)
        if learner := self.learners.get(CRITIC):
            score = partial(learner.score, learner.scorer(self._whole_weights(CRITIC)))
            encode = model.chat.vocabulary.encode
            batch = with_values(batch, method, score, encode, model.max_length, all_gather)
        return batch

    def credit(self, batch: Batch) -> dict[Call, Credit]:
        """Applies each role's credit rule. It changes nothing, so it can be called again."""
        return self._setup.method.credit(batch)

    def update(self, batch: Batch, credits: Credits) -> dict[str, Any]:
        """Trains on the calls in `credits`, which may be bare advantages. Returns the metrics."""
        config, models, credits = self.config, self._models, as_credits(credits)
        if strays := credits.keys() - set(batch.calls):
            role = min(call.role for call in strays)
            raise UserError(f"A call of {role!r} has credit, but is not among `batch.calls`.")
        table = self._setup.method.loss_table(batch, credits)
        targets = [target for target in table if batch.trees[target.tree_index].is_local]
        has_critic = CRITIC in self.learners
        value_targets = value_table(batch, credits, models.all_gather) if has_critic else {}
        references = self._fixed.kl_references(batch, targets)
        section, lag = config.optimizer, self.pipeline.lag
        scale = rate_schedule(section.warmup_steps, section.decay_steps)(self.step + 1)

        self.state = self.state.with_lagged_copy(models)
        stats = []
        for name, peak in learning_rates(config).items():
            of_weights = [target for target in targets if target.call.weights == name]
            stats.append(self._fit(name, of_weights, scale * peak, references.get(name.model)))
        roles = {call.role for call in batch.calls}
        cap = models.main.importance_cap if lag else None
        total = UpdateStats.of_all(stats)
        metrics = update_metrics(total, roles, bool(references), cap, models.all_gather)
        if has_critic:
            metrics |= self._fit_critic(batch, value_targets, scale, total.non_finite)
        if lag:
            metrics["lag"] = min(self.step, lag)

        self.pipeline.cancel(self.step + 1)
        self.state = replace(self.state, step=self.step + 1)
        if self.step % config.rollout.earlier_every == 0:
            self.state = self.state.with_snapshots(models)
        return metrics | {"learning_rate": scale * section.learning_rate}

    def _fit(
        self, name: WeightsName, targets: Sequence[Target], rate: Any, reference: Reference | None
    ) -> UpdateStats:
        """Updates one set of weights on its targets."""
        learner, section = self.learners[name], self.config.learner
        minibatches = learner.minibatches(
            targets, self._whole_weights(name), reference, section.minibatches, section.epochs
        )
        self.pipeline.free_next_engine(self.state)  # The gradient takes the sampler's memory.
        base = self._fixed.bases.get(name.model)
        updated, stats = learner.update(self.state.trained[name], minibatches, rate, base)
        self.state = replace(self.state, trained={**self.state.trained, name: updated})
        return stats

    def _fit_critic(
        self, batch: Batch, targets: Mapping[Any, Target], scale: float, non_finite: int
    ) -> dict[str, Any]:
        """Updates the critic, and returns its metrics. `non_finite` is the policies' count."""
        fit = critic.Fit.of(batch.values, targets, self._models.all_gather)
        metrics = {"critic/explained": fit.explained}
        if self.step == 0:
            centred, fit = critic.centred(self.state.trained[CRITIC], fit)
            self.state = replace(self.state, trained={**self.state.trained, CRITIC: centred})
        params, final_norm = self.state.trained[CRITIC].params, self._whole_weights(CRITIC)["norm"]
        peaks = critic.peak_rates(params, final_norm, self.config.critic.learning_rate, fit)
        rates = jax.tree.map(lambda peak: scale * peak, peaks)
        stats = self._fit(CRITIC, [*targets.values()], rates, None)
        metrics |= {"critic/loss": stats.loss, "critic/grad_norm": stats.grad_norm}
        return metrics | {"non_finite_updates": non_finite + stats.non_finite}

    def _whole_weights(self, name: WeightsName) -> Params:
        """Returns trained weights as the model reads them: an adapter is laid over its base."""
        return overlay(self._fixed.bases.get(name.model), self.state.trained[name].params)

    def publish(self) -> None:
        """Gives the engine the latest weights."""
        self.pipeline.latest_engine(self.state)

    def _metrics(
        self, rollout: StepRollout, credits: Mapping, learned: Mapping, clock: StepClock
    ) -> dict[str, Any]:
        """Returns a step's metrics, which are the same on every host."""
        tokens = sum(map(Counter, hosts.all_gather(rollout.counts)), Counter[str]())
        fused = self._models.fused_attention()
        metrics = {
            "step": self.step,
            **rollout_metrics(rollout.trees, credits),
            **({"trees_kept": len(rollout.kept)} if self.config.rollout.refill else {}),
            "lowest_reward": rollout.lowest_reward,
            **learned,
            "tokens": tokens["prompt"] + tokens["decoded"],
            **{f"tokens/{kind}": count for kind, count in sorted(tokens.items())},
            **{f"fused_attention/{part}": int(is_on) for part, is_on in fused.items()},
            **clock.metrics(hosts.of(self._models.main.sampler_mesh)),
        }
        return hosts.all_gather(metrics if hosts.is_first() else None)[0]

    def evaluate(self) -> list[dict[str, Any]]:
        """Returns a summary for each set in `data.eval`, as `jaxagents eval` prints it."""
        setup, engine = self._setup, self.pipeline.latest_engine(self.state)
        if not setup.held_out:
            raise UserError("There is no data to evaluate on. Set data.eval.")
        evaluator = Evaluator(setup, self._models, setup.questions | self._tasks_by_hand)
        history = History(list(self._evaluations), self.state.lowest_reward)
        for data in setup.held_out:
            done = evaluator.evaluate(engine, evaluator.held_out(data), history)
            self._evaluations.append({"step": self.step, **done.summary})
        return self._evaluations[-len(setup.held_out) :]

    def export(self, folder: str | PathLike, *, role: str | None = None) -> None:
        """Writes trained weights as a Hugging Face model folder, with any adapter merged.

        Name a `role` if roles have weights of their own.
        """
        path, name = new_folder(folder), weights_of(self.config, role)
        if name not in self.state.trained:
            raise UserError("A Trainer exports only weights that it trains.")
        model, params = self._models.of(name), self.state.trained[name].params
        if model.lora:
            params = merged(self._fixed.bases[model.key], params, model.arch.adapter_scale)
        export_model(model, params, path, self._setup.questions | self._tasks_by_hand)
