"""A step's first stage: samples its trees, exchanges them between hosts, and refills the batch."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jaxagents.assembly.episode_checks import refuse_outages
from jaxagents.assembly.models import Models
from jaxagents.assembly.setup import Setup
from jaxagents.credit.failures import failure_outcome, lowest_return, score_failures
from jaxagents.credit.rules import local_total
from jaxagents.distributed import hosts
from jaxagents.distributed.exchange import exchange_trees
from jaxagents.rollout.config import RolloutConfig
from jaxagents.training.pipeline import Pipeline
from jaxagents.training.state import TrainerState
from jaxagents.types.tree import Episode, Task, Tree


class StepRollout(NamedTuple):
    """Holds the scored trees of one step.

    Attributes:
        trees: Every tree that was sampled, on any host.
        kept: The trees to train on. They are all of them, unless the batch was refilled.
        counts: The tokens that this host's engine handled, by their kind.
        lowest_reward: The least that a finished episode earned, now or when one last finished.
    """

    trees: list[Tree]
    kept: list[Tree]
    counts: Counter[str]
    lowest_reward: float | None


def roll_out_step(
    setup: Setup,
    models: Models,
    pipeline: Pipeline,
    rollout_config: RolloutConfig,
    state: TrainerState,
    tasks: Sequence[Task] | None = None,
) -> StepRollout:
    """Rolls out step `state.step + 1`, on `tasks` or else on that step's training tasks.

    With `rollout.refill`, it draws more tasks until enough trees have episodes that earned
    different rewards, and keeps only those (DAPO's dynamic sampling).
    """
    section, method, step = setup.config.rollout, setup.method, state.step + 1
    samplers, learners = hosts.of(models.main.sampler_mesh), hosts.of(models.main.mesh)
    reads_all_text = not all(rule.declared.reach for rule in method.rules)
    trees: list[Tree] = []
    counts = Counter[str]()

    def start(step: int, tasks: Sequence[Task], refill: int = 0) -> None:
        pipeline.start(state, step, rollout_config, method.rollouts(step, tasks, refill))

    def collect() -> None:
        rollouts, sampled, tokens = pipeline.finish(step)
        trees.extend(exchange_trees(sampled, rollouts, samplers, learners, reads_all_text))
        counts.update(tokens)

    if tasks is not None:
        start(step, tasks)
    else:
        last_in_flight = max(min(step + pipeline.lag, setup.config.steps), step)
        for upcoming in range(step, last_in_flight + 1):
            if not pipeline.has_started(upcoming):
                start(upcoming, setup.tasks(upcoming))
    collect()
    wanted, refills = len(trees), section.refill and tasks is None
    for refill in range(1, section.refill_rounds + 1):
        if refills and len(with_varied_rewards(trees)) < wanted:
            start(step, setup.tasks(step, refill), refill)
            collect()

    refuse_outages(trees, section.max_excluded)
    episodes = [episode for tree in trees for episode in tree.scored]
    lowest = lowest_return(episodes)
    lowest = state.lowest_reward if lowest is None else lowest
    score_failures(episodes, failure_outcome(section.failure_reward, lowest))
    kept = (with_varied_rewards(trees) or trees)[:wanted] if refills else trees
    return StepRollout(trees, kept, counts, lowest)


def with_varied_rewards(trees: Sequence[Tree]) -> list[Tree]:
    """Returns the trees whose episodes did not all earn the same."""
    return [tree for tree in trees if len(set(map(_earned, tree.scored))) > 1]


def _earned(episode: Episode) -> tuple:
    reward, local = episode.reward, local_total(episode, episode.calls)
    return episode.status, reward.outcome, local, *sorted(reward.outcomes.items())
