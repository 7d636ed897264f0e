"""What a failed episode is worth: never more than a finished one, so that failing never pays."""

from collections.abc import Iterable, Sequence

from jaxagents.types.tree import Episode, Reward

_MARGIN = 0.1


def failure_outcome(most: float, lowest: float | None) -> float:
    """Returns a failure's outcome: `most`, or a little below the `lowest` finished episode's."""
    return most if lowest is None or most <= lowest else lowest - _MARGIN * abs(lowest)


def lowest_return(episodes: Iterable[Episode]) -> float | None:
    """Returns the least that a finished episode earned, with all of its penalties."""

    def with_penalties(episode: Episode) -> float:
        reward = episode.reward
        local = (value for call in episode.calls for value in reward.local_to(call).values())
        penalties = sum(value for value in local if value < 0)
        return min([reward.outcome, *reward.outcomes.values()]) + penalties

    return min((with_penalties(e) for e in episodes if e.status == "done"), default=None)


def score_failures(episodes: Iterable[Episode], outcome: float) -> None:
    """Gives `outcome` to the failed episodes, and to the counterfactual replays that failed."""
    for episode in episodes:
        if episode.status == "failed":
            episode.reward = Reward(outcome)
        replays = episode.counterfactuals
        replays.update({call: outcome for call, value in replays.items() if value is None})


def failures_last(rewards: Sequence[float], failed: Sequence[bool]) -> list[float]:
    """Returns one group's rewards, changed so that no failure ranks above a finished episode."""
    pairs = list(zip(rewards, failed, strict=True))
    lowest = min((reward for reward, is_failure in pairs if not is_failure), default=None)
    if lowest is None or not any(failed):
        return list(rewards)
    # All get the same, as a call that a failure shares with a finished episode gets their mean.
    least = failure_outcome(min(reward for reward, is_failure in pairs if is_failure), lowest)
    return [least if is_failure else reward for reward, is_failure in pairs]
