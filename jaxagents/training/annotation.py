"""Adds the teacher's log-probs and the critic's values to a batch, so that credit is pure."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxagents.credit.assignment import batch_of_each
from jaxagents.credit.rules import Batch
from jaxagents.training.method import Method
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Annotations, Call, Reply

Score = Callable[[Sequence[Call]], Mapping[Call, np.ndarray]]
"""A number for each token of each call's reply."""


def with_teacher(batch: Batch, method: Method, teacher: Score) -> Batch:
    calls = [call for call in batch.calls if "teacher" in method.rule_of(call.role).needs]
    return replace(batch, teacher=Annotations("teacher", teacher(calls))) if calls else batch


def with_values(
    batch: Batch, method: Method, critic: Score, encode: Callable[[str], list[int]], limit: int
) -> Batch:
    """`limit` is the most tokens that the critic reads at once."""
    inputs: dict[Hashable, Call] = {}
    for rule, own in batch_of_each(batch, method.rule_of).items():
        if rule.critic_inputs:
            wanted = rule.critic_inputs(own, encode).items()
            inputs |= {key: _as_call(shown, limit) for key, shown in wanted}
        elif "critic" in rule.needs:
            inputs |= {call: call for call in own.calls}
    scores = critic(list(inputs.values()))
    values = Annotations("critic", {key: scores[call] for key, call in inputs.items()})
    return replace(batch, values=values, critic_inputs=inputs)


def _as_call(shown: Call | Sequence[int], limit: int) -> Call:
    """Token ids ask for one value, after them. Too long a history loses its middle."""
    if isinstance(shown, Call):
        return shown
    if isinstance(shown, str) or not len(shown):
        raise UserError(f"The critic reads a call or some token ids, and not {shown!r}.")
    ids = tuple(shown)
    if len(ids) >= limit:
        ids = ids[: limit // 2 - 1] + ids[-(limit // 2) :]
    return Call("critic", Reply("", ids=(0,)), prompt=ids)
