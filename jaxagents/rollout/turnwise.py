"""AT-GRPO's tree: each turn has its candidates, and the next turn follows the best of them."""

from collections.abc import Mapping

from jaxagents.rollout.replay import Branches, Origin, Replay
from jaxagents.types.tree import Episode


def next_candidates(replay: Replay, played: Mapping[Branches, Episode]) -> list[Branches]:
    """`played` has the last turn's candidates, each run to its end. At first it is empty."""
    best, turn, origin = frozenset[tuple[int, int]](), 0, None
    if played:
        last = max(fork for branches in played for fork, _ in branches)

        def worth(branches: Branches) -> float:
            episode = played[branches]
            own = [call for call in episode.calls if replay.turn_of.get(call) == last]
            local = sum(sum(episode.reward.local_to(call).values()) for call in own)
            return local + (
                episode.reward.outcome_of(own[0].role) if own else episode.reward.outcome
            )

        finished = [
            branches for branches in sorted(played, key=sorted) if played[branches].status == "done"
        ]
        if not finished:
            return []
        best = max(finished, key=worth)
        if not (later := [c for c in played[best].calls if replay.turn_of.get(c, 0) > last]):
            return []
        call = min(later, key=replay.turn_of.__getitem__)
        turn, origin = replay.turn_of[call], Origin(call.role, replay.places[call], call.parents)
    candidates = [best | {(turn, branch + 1)} for branch in range(replay.plan.best_of)]
    replay.origins |= dict.fromkeys(candidates, origin) if origin else {}
    return candidates
