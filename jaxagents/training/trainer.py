"""One training step, in stages: roll out, annotate, credit, update, publish."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

import jax
import numpy as np

from jaxagents.config.recipes import Recipe, build_config
from jaxagents.config.roles import (
    CRITIC,
    FROZEN,
    START,
    TEACHER,
    earlier_weights,
    model_of,
    on_model,
    samples_from_start,
)
from jaxagents.config.unused import check_unused
from jaxagents.credit.assignment import as_credits
from jaxagents.credit.failures import failure_outcome, lowest_return, score_failures
from jaxagents.credit.rules import Batch, Credit, Credits
from jaxagents.credit.table import Target, value_table
from jaxagents.data.seen import SeenQuestions
from jaxagents.distributed import hosts
from jaxagents.learning.learner import Anchor, Learner, ScorePack
from jaxagents.learning.optimizer import TrainState, learning_rate
from jaxagents.learning.prepared import UpdateStats
from jaxagents.models.decoder import Params
from jaxagents.models.lora import merged, overlay
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.scores import History
from jaxagents.training import critic
from jaxagents.training.annotation import Score, refuse_unreadable, with_teacher, with_values
from jaxagents.training.data_checks import refuse_unused_metric
from jaxagents.training.export import export_model, new_folder, weights_of
from jaxagents.training.health import Health, refuse_outages
from jaxagents.training.metrics import rollout_metrics, update_metrics
from jaxagents.training.model import Models, find_models
from jaxagents.training.pipeline import Pipeline, Weights
from jaxagents.training.refill import varied
from jaxagents.training.setup import Setup
from jaxagents.training.sharing import exchange
from jaxagents.training.step_clock import StepClock
from jaxagents.training.teacher import check_teacher, needs_teacher, teacher_architecture
from jaxagents.training.warm_start import starting_weights
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call, Task, Tree


@dataclass(frozen=True)
class StepResult:
    trees: list[Tree]
    credits: dict[Call, Credit]
    metrics: dict[str, Any]


class Trainer:
    """Holds the weights, and takes steps with the engine that it is given. It writes no files."""

    def __init__(self, setup: Setup, models: Models, engine: Engine) -> None:
        if not isinstance(engine, Engine):
            raise UserError("An engine needs counts, submit, advance, reset, publish and withdraw.")
        self.config, model = setup.config, models.main
        self.learners = {
            key: one.learner() for key, one in models.items() if one.trained or not key
        }
        """By the model's key."""
        self.pipeline = Pipeline(models, engine, setup.config.rollout.lag)
        self.rollout_config = setup.training_rollouts(models)
        self.needs = setup.method.needs
        self.lowest_reward: float | None = None
        """The least that a finished episode earned, in the last step that had one."""
        self.states: dict[str, TrainState] = {}
        """The shared policy, roles' own adapters and models, and any critic."""
        self._setup, self._models, self._method = setup, models, setup.method
        self._main, self._share = model, self.learners[""].share
        self._critic = model.learner(critic=True) if CRITIC in setup.method.needs else None
        if self._critic:
            refuse_unreadable(models, setup.method)
        self._rates = setup.learning_rates
        self.earlier: Weights = {}
        """The snapshots that roles with `earlier` weights run on."""
        self._rolled_out: list[Tree] = []
        self._bases: dict[str, Params] = {}
        self._references: dict[str, ScorePack] = {}
        self._teacher: Score = self._score_by_start
        self._samplers, self._counts = hosts.of(model.sampler_mesh), Counter[str]()
        self._own: frozenset[int] | None = None
        self._given_by_hand = SeenQuestions()
        self._evals: list[dict[str, Any]] = []
        self._health = Health(setup.config, setup.team)

    @classmethod
    def from_recipe(
        cls,
        recipe: Recipe,
        overrides: Mapping[str, Any] | None = None,
        *,
        engine: Engine | None = None,
    ) -> "Trainer":
        """A trainer at step 0, after any warm start. The default engine is the JAX sampler."""
        config = build_config(recipe, overrides)
        setup = Setup(config)
        if needs_teacher(setup) and not config.teacher.source:
            raise UserError("A Trainer trains no teacher. Train one, and set teacher.source.")
        check_unused(config, recipe, TEACHER in setup.method.needs)
        setup.check_data()
        refuse_unused_metric(config, setup.training, setup.held_out)
        models, teacher = Models(find_models(config), config, setup.method.needs), None
        models.main.teacher = teacher_architecture(config, setup.method.needs, models.main.arch)
        if needs_teacher(setup):
            teacher = check_teacher(config.teacher.source, None, setup, models)
        setup.corpora.check()
        models.check()
        trainer = cls(setup, models, engine or models.sampler())
        score = teacher.load() if teacher and models.main.learns else None
        trainer.begin(trainer.starting_weights(), score)
        return trainer

    def starting_weights(self, folder: RunFolder | None = None) -> dict[str, Params]:
        return {
            key: starting_weights(m, self.rollout_config, folder) for key, m in self._models.items()
        }

    def begin(
        self,
        starts: Mapping[str, Params],
        teacher: Score | None = None,
        states: Mapping[str, TrainState] | None = None,
        older: Sequence[Weights] = (),
    ) -> None:
        """Consumes each model's start: the KL reference, and the frozen weights.

        `older` is as `latest_states` gives it.
        """
        config, lora, self._teacher = self.config, self._main.lora, teacher or self._teacher
        for key, learner in self.learners.items():
            if lora:
                self._bases[key] = starts[key]
            if (START in self.needs or config.teacher.source == START) and self._models[
                key
            ].trained:
                fixed = starts[key] if lora else self._models[key].frozen(starts[key])
                self._references[key] = learner.scorer(fixed)
        for name, learner in self._learners().items():
            start = starts[model_of(name)]
            if states or not self._main.learns:
                self.states[name] = (states or self.state_layouts())[name]
            elif lora or name == CRITIC:
                seed = np.array([config.seed % 2**32, zlib.crc32(name.encode())], np.uint32)
                self.states[name] = learner.init(learner.programs.start(start, seed))
            else:
                self.states[name] = learner.init(start)
        frozen = {on_model(FROZEN, k): starts[k] for k in starts if samples_from_start(config, k)}
        self.earlier = older[-1] if older else self._snapshots()
        self.pipeline.begin(frozen, self._weights(), older[:-1])
        self.publish()

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return self.pipeline.step

    def _weights(self) -> Weights:
        return {name: self.states[name].params for name in self._rates} | dict(self.earlier)

    def _snapshots(self) -> Weights:
        names = earlier_weights(self.config).items()
        return {name: self._models.of(of).frozen(self.states[of].params) for name, of in names}

    def state_layouts(self) -> dict[str, TrainState]:
        return {name: learner.programs.state_layout for name, learner in self._learners().items()}

    def _learners(self) -> dict[str, Learner]:
        policies = {name: self.learners[model_of(name)] for name in self._rates}
        return policies | ({CRITIC: self._critic} if self._critic else {})

    def _score_by_start(self, calls: Sequence[Call]) -> dict[Call, np.ndarray]:
        scores: dict[Call, np.ndarray] = {}
        for key, scorer in self._references.items():
            own = [call for call in calls if model_of(call.weights) == key]
            scores |= self.learners[key].score(scorer, own)
        return scores

    def take_step(self, tasks: Sequence[Task] | None = None) -> StepResult:
        """Every stage in turn. Its `trees` are those that this host learned from."""
        clock = StepClock(self.pipeline.idleness, list(self._learners().values()))
        with clock.phase("rollout"):
            trees = self.roll_out(tasks)
        credits, learned = {}, {}
        if self._main.learns:
            with clock.phase("credit"):
                batch = self.annotate(trees)
                with clock.phase("learner_idle/credit"):
                    credits = self.credit(batch)
                    self._health.check_step(self._rolled_out, batch, credits)
            with clock.phase("update"):
                learned = self.update(batch, credits)
            self._health.check_update(learned)
        else:
            self._withdraw()
            self.pipeline.before_update()
            self.pipeline.after_update(self._weights())
        self.publish()
        sampled = sum(map(Counter, hosts.all_gather(self._counts)), Counter[str]())
        fused = self._models.fused_attention()
        metrics = {
            "step": self.step,
            **rollout_metrics(self._rolled_out, credits),
            **({"trees_kept": len(trees)} if self.config.rollout.refill else {}),
            "lowest_reward": self.lowest_reward,
            **learned,
            "tokens": sampled["prompt"] + sampled["decoded"],
            **{f"tokens/{name}": count for name, count in sorted(sampled.items())},
            **{f"fused_attention/{part}": int(on) for part, on in fused.items()},
            **clock.metrics(self._samplers),
        }
        own = [tree for n, tree in enumerate(trees) if self._own is None or n in self._own]
        return StepResult(own, credits, hosts.all_gather(metrics if hosts.is_first() else None)[0])

    def roll_out(self, tasks: Sequence[Task] | None = None) -> list[Tree]:
        """Scored trees, by default for the next step's tasks. With a lag, later steps start too.

        Judges and counterfactual replays need the engine, so they run here, beside the episodes.
        """
        config, pipeline, step = self.config, self.pipeline, self.step + 1
        if tasks is not None:
            if not (tasks and all(isinstance(task, Task) for task in tasks)):
                raise UserError("roll_out takes a list of jaxagents.Task.")
            self._given_by_hand |= SeenQuestions.of_tasks(tasks)
            pipeline.start(step, self.rollout_config, self._method.rollouts(step, tasks))
        else:
            for later in range(step, max(min(step + pipeline.lag, config.steps), step) + 1):
                if not pipeline.has_started(later):
                    own = self._setup.tasks(later)
                    pipeline.start(later, self.rollout_config, self._method.rollouts(later, own))
        self._counts, self._own, self._rolled_out = Counter(), None, []
        trees = self._finish(step)
        wanted, refills = len(trees), config.rollout.refill and tasks is None
        for refill in range(1, config.rollout.refill_rounds + 1) if refills else ():
            if len(varied(trees, wanted)) < wanted:
                more = self._method.rollouts(step, self._setup.tasks(step, refill), refill)
                pipeline.start(step, self.rollout_config, more)
                trees = self._finish(step)
        refuse_outages(trees, config.rollout.max_excluded)
        episodes = [episode for tree in trees for episode in tree.scored]
        if (lowest := lowest_return(episodes)) is not None:
            self.lowest_reward = lowest
        score_failures(episodes, failure_outcome(config.rollout.failure_reward, self.lowest_reward))
        self._health.check_episodes(trees)
        if not refills:
            return trees
        kept = varied(trees, wanted) or list(range(wanted))
        if self._own is not None:
            self._own = frozenset(n for n, index in enumerate(kept) if index in self._own)
        return [trees[index] for index in kept]

    def _finish(self, step: int) -> list[Tree]:
        """All of the step's trees so far, once those in flight have ended."""
        rollouts, mine, counts = self.pipeline.finish(step)
        whole = not all(rule.reach for rule in self._method.rules)
        trees, own = exchange(mine, rollouts, self._samplers, hosts.of(self._main.mesh), whole)
        if own is not None:
            self._own = frozenset([*(self._own or ()), *(len(self._rolled_out) + n for n in own)])
        self._counts.update(counts)
        self._rolled_out = [*self._rolled_out, *trees]
        return self._rolled_out

    def annotate(self, trees: Sequence[Tree]) -> Batch:
        """The batch that credit rules read, with the teacher's and the critic's scores."""
        model, method, share = self._main, self._method, self._share
        batch = method.batch(self.step + 1, trees, self._own)
        if model.backend.frees_early:
            self._withdraw()
        if TEACHER in self.needs:
            batch = with_teacher(batch, method, self._teacher, share)
        if self._critic:
            weights = self._critic.scorer(overlay(self._bases.get(""), self.states[CRITIC].params))
            score, encode = partial(self._critic.score, weights), model.chat.vocabulary.encode
            batch = with_values(batch, method, score, encode, model.max_length, share)
        return batch

    def credit(self, batch: Batch) -> dict[Call, Credit]:
        """Each role's credit rule. It changes nothing, so it can be called again."""
        return self._method.credit(batch, self._share)

    def update(self, batch: Batch, credits: Credits) -> dict[str, Any]:
        """Trains on the calls in `credits`, which may be bare advantages. Returns the metrics."""
        config, schedule, given = self.config, self.config.optimizer, as_credits(credits)
        if strays := given.keys() - set(batch.calls):
            role = min(call.role for call in strays)
            raise UserError(f"A call of {role!r} has credit, but is not among `batch.calls`.")
        share, table = self._share, self._method.loss_table(batch, given)
        targets = [t for t in table if batch.own is None or t.tree_index in batch.own]
        value_targets = value_table(batch, given, share) if self._critic else {}
        anchors = self._anchors(batch, targets)
        scale = learning_rate(self.step + 1, 1.0, schedule.warmup_steps, schedule.decay_steps)

        def fit(name: str, learner: Learner, own: Sequence[Target], peak: Any) -> UpdateStats:
            self.states[name], stats = learner.update(
                self.states[name],
                own,
                jax.tree.map(lambda rate: scale * rate, peak),
                base=self._bases.get(model_of(name)),
                anchor=anchors.get(model_of(name)),
                minibatches=config.learner.minibatches,
                epochs=config.learner.epochs,
                make_room=self._withdraw,
            )
            return stats

        all_stats, lag = [], self.pipeline.lag
        self.pipeline.before_update()
        for name, rate in self._rates.items():
            own = [target for target in targets if target.call.weights == name]
            all_stats.append(fit(name, self.learners[model_of(name)], own, rate))
        cap = self._main.importance_cap if lag else None
        roles = {call.role for call in batch.calls}
        metrics = update_metrics(UpdateStats.of_all(all_stats), roles, bool(anchors), cap, share)
        if self._critic:
            before = critic.Fit.of(batch.values, value_targets, share)
            metrics["critic/explained"] = before.explained
            if self.step == 0:
                self.states[CRITIC], before = critic.started(self.states[CRITIC], before)
            params = self.states[CRITIC].params
            final_norm = overlay(self._bases.get(""), params)["norm"]
            rates = critic.rates(params, final_norm, config.critic.learning_rate, before)
            stats = fit(CRITIC, self._critic, [*value_targets.values()], rates)
            metrics |= {"critic/loss": stats.loss, "critic/grad_norm": stats.grad_norm}
            metrics["non_finite_updates"] += stats.non_finite
        metrics |= {"lag": min(self.step, lag)} if lag else {}
        if (self.step + 1) % config.rollout.earlier_every == 0:
            self.earlier = self._snapshots()
        self.pipeline.after_update(self._weights())
        return metrics | {"learning_rate": scale * schedule.learning_rate}

    def _anchors(self, batch: Batch, targets: Sequence[Target]) -> Mapping[str, Anchor]:
        """Each model's KL reference. A teacher scores no call twice."""
        if self.config.loss.anchor != TEACHER or TEACHER not in self.needs:
            return self._references if self.config.loss.anchor == START else {}
        students = self._method.students()
        calls = (target.call for target in targets if model_of(target.call.weights) in students)
        scores = {**batch.teacher, **self._teacher([c for c in calls if c not in batch.teacher])}
        return dict.fromkeys(students, scores)

    def publish(self) -> None:
        """Gives the engine the latest weights."""
        self.pipeline.latest_engine()

    def evaluate(self) -> list[dict[str, Any]]:
        """A summary for each set in `data.eval`, as `jaxagents eval` prints it."""
        setup, engine = self._setup, self.pipeline.latest_engine()
        if not setup.held_out:
            raise UserError("There is no data to evaluate on. Set data.eval.")
        evaluator, history = (
            setup.evaluator(self._models, setup.questions | self._given_by_hand),
            History(self._evals, self.lowest_reward),
        )
        done = [
            evaluator.evaluate(engine, evaluator.held_out(data), history) for data in setup.held_out
        ]
        summaries = [{"step": self.step, **one.summary} for one in done]
        self._evals += summaries
        return summaries

    def export(self, folder: str | PathLike, *, role: str | None = None) -> None:
        """Writes trained weights as a Hugging Face model folder, with any adapter merged."""
        path, name = new_folder(folder), weights_of(self.config, role)
        if name not in self._rates:
            raise UserError("A Trainer exports only weights that it trains.")
        model, params = self._models.of(name), self.states[name].params
        if model.lora:
            params = merged(self._bases[model.key], params, model.arch.adapter_scale)
        export_model(model, params, path, self._setup.questions | self._given_by_hand)

    def _withdraw(self) -> None:
        self.pipeline.withdraw()
        self._main.backend.after_freeing()
