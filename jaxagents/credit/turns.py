"""Rules that compare single calls of a role: with all its others, by state, or by turn."""

from collections.abc import Hashable
from dataclasses import replace
from statistics import fmean

from jaxagents.credit.groups import Member, compared, outcome
from jaxagents.credit.rules import Batch, Credit, episodes_with, local_total, needs
from jaxagents.types.tree import Call, Episode


@needs(reach="numbers")
def dr_mas(batch: Batch) -> dict[Call, Credit]:
    """Normalises each role by its own calls on the task (Dr. MAS, arXiv 2602.08847)."""
    return outcome(batch, per="call")


@needs(reach="tree")
def gigpo(batch: Batch, *, gamma: float = 0.95, weight: float = 1.0) -> dict[Call, Credit]:
    """Gives a call its episode's advantage plus `weight` times its step's (GiGPO, 2505.10978).

    Steps of a role on a task are compared, by discounted return, if their prompts are equal.
    """
    by_state: dict[Hashable, list[Member]] = {}
    for index, tree in enumerate(batch.trees):
        for episode in tree.scored:
            for role in dict.fromkeys(call.role for call in episode.calls):
                to_come = episode.reward.outcome_of(role)
                for call in reversed(episode.calls_of(role)):
                    to_come += local_total(episode, [call])
                    if batch.wants(call):
                        member = Member([call], to_come, episode.status == "failed")
                        by_state.setdefault((index, role, call.prompt), []).append(member)
                    to_come *= gamma
    steps = compared(batch, by_state)
    return {
        call: replace(credit, advantage=credit.advantage + weight * steps[call].advantage)  # type: ignore[operator]
        for call, credit in outcome(batch).items()
        if call in steps
    }


@needs(reach="numbers")
def at_grpo(batch: Batch, *, alpha: float = 1.0) -> dict[Call, Credit]:
    """Compares a task's calls by role and turn (AT-GRPO, arXiv 2510.11062).

    A call earns `alpha` times the outcome, plus its own local rewards.
    """
    groups: dict[Hashable, list[Member]] = {}
    for index, tree in enumerate(batch.trees):
        for call, episodes in episodes_with(tree).items():
            if not batch.wants(call):
                continue
            # Later forks followed this call only because it had won, and would flatter it.
            first = min(map(_last_fork, episodes))
            fair = [episode for episode in episodes if _last_fork(episode) == first]
            earned = fmean(
                alpha * e.reward.outcome_of(call.role) + local_total(e, [call]) for e in fair
            )
            member = Member([call], earned, all(episode.status == "failed" for episode in fair))
            turn = fair[0].calls_of(call.role).index(call)
            groups.setdefault((index, call.role, turn), []).append(member)
    return compared(batch, groups)


def _last_fork(episode: Episode) -> int:
    return max((fork for call in episode.calls for fork, _ in call.branch), default=0)
