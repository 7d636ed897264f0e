"""Tries a call again after an outage, and decides whether the service or the reply is to blame.

An episode that meets an outage is left out of training. If a reply could cause that, as by making a
tool hang, it would escape its score. So a call that fails every time while the same service answers
others is the reply's fault. No call that succeeded is ever repeated to find that out.
"""

import asyncio
import time
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from jaxagents.types.errors import ActionError, Outage

T = TypeVar("T")

PAUSES = (0.2, 1.0)
"""These are the seconds to wait before each further try."""


class MissedDeadline(Outage):
    """A call gave no answer. It had been silent `since` that time of the monotonic clock."""

    def __init__(self, message: str, since: float) -> None:
        super().__init__(message)
        self.since = since


class RateLimited(Outage):
    """A service refused a call for its load. It may answer others, but no reply is to blame."""


class CausedOutage(ActionError):
    """A reply is to blame for this outage. The episode fails, even if the team catches this."""

    def __init__(self, outage: Outage) -> None:
        tries = len(PAUSES) + 1
        super().__init__(f"{outage} (at all {tries} tries, while other calls were answered)")
        self.outage = outage


class _Answer(NamedTuple):
    """Holds the times of a try that succeeded. `end` is first, so that answers sort by it."""

    end: float
    start: float


class _Fault(NamedTuple):
    """Holds the times of a call that failed at every try.

    They are when its first try began, when it first showed a failure, and when its last try began.
    """

    first_tried: float
    first_seen: float
    last_tried: float


@dataclass
class _Service:
    """Records what has become of one rollout's calls to one function or endpoint."""

    answers: list[_Answer] = field(default_factory=list)
    faults: list[_Fault] = field(default_factory=list)
    recovered: int = 0
    """This counts the calls that were answered only at a further try."""
    running: set[asyncio.Future[None]] = field(default_factory=set)

    def blames_the_reply(self, fault: _Fault) -> bool:
        """Says whether the service was up while this call kept failing.

        An answer after the first failure shows that, if its call began between the first try and
        the last. The last calls of a batch have none after them, and look as if the service had
        just gone down. They are blamed only if they are about as few as the runs of faults that
        were shown to be replies'.
        """
        # A function may answer a few calls without its service, as from a cache.
        is_mostly_down = len(self.faults) >= 3 * len(self.answers)
        if is_mostly_down or self._is_too_flaky():
            return False
        if self._was_up_during(fault):
            return True
        ends = [answer.end for answer in self.answers]
        # Faults with no answer between them are one run.
        runs = Counter((bisect(ends, f.first_seen), self._was_up_during(f)) for f in self.faults)
        longest_shown = max((size for (_, was_up), size in runs.items() if was_up), default=0)
        return runs[bisect(ends, fault.first_seen), False] <= longest_shown + 1

    def _is_too_flaky(self) -> bool:
        """Says whether so many tries fail at random that chance explains a tenth of the faults."""
        by_chance = self.recovered * (self.recovered / len(self.answers)) ** len(PAUSES)
        return by_chance >= len(self.faults) / 10

    def _was_up_during(self, fault: _Fault) -> bool:
        """Says whether a call that began between the fault's tries was answered after it failed."""
        later = self.answers[bisect(self.answers, (fault.first_seen,)) :]
        return any(fault.first_tried < answer.start < fault.last_tried for answer in later)


class Retries:
    """Makes one rollout's calls to tools, rewards and endpoints, and repeats those that fail."""

    def __init__(self) -> None:
        self._services: defaultdict[Hashable, _Service] = defaultdict(_Service)

    async def call(
        self,
        name: Hashable,
        attempt: Callable[[], Awaitable[T]],
        may_repeat: Callable[[Outage], bool],
    ) -> T:
        """Returns what the first `attempt` without an outage returns.

        Args:
            name: The same for all calls to one service.
            attempt: Makes the call once.
            may_repeat: Says, after an outage, whether the call can be made again.

        Raises:
            CausedOutage: Every try failed, while the service answered others.
            Outage: Every try failed, and that may be the service's fault.
        """
        service = self._services[name]
        ended = asyncio.get_running_loop().create_future()
        service.running.add(ended)
        try:
            first_tried = time.monotonic()
            first_seen = 0.0
            for pause in (*PAUSES, 0):
                start = time.monotonic()
                try:
                    result = await attempt()
                except Outage as error:
                    if not may_repeat(error):
                        raise
                    outage = error
                else:
                    service.answers.append(_Answer(time.monotonic(), start))
                    if first_seen:
                        service.recovered += 1
                    return result
                seen = outage.since if isinstance(outage, MissedDeadline) else time.monotonic()
                first_seen = first_seen or seen
                await asyncio.sleep(pause)
            service.faults.append(fault := _Fault(first_tried, first_seen, start))
        finally:
            service.running.remove(ended)
            ended.set_result(None)
        if (
            service.running
        ):  # The calls that are still under way will show whether the service is up.
            await asyncio.wait(service.running)
        if not isinstance(outage, RateLimited) and service.blames_the_reply(fault):
            raise CausedOutage(outage)
        raise outage
