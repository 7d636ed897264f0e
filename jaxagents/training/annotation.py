"""Adds the teacher's log-probs and the critic's values to a batch, so that credit is pure."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxagents.assembly.method import BoundRule, Method
from jaxagents.assembly.teacher import Score
from jaxagents.credit.assignment import batch_of_each
from jaxagents.credit.rules import Batch
from jaxagents.distributed.exchange import AllGather, dealt_out
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Annotations, Call, Reply

_Wanted = dict[BoundRule, Mapping[Any, Call]]
"""This has, for each rule, the calls to score by the keys that the rule will look them up with."""


def with_teacher(
    batch: Batch, method: Method, teacher: Score, all_gather: AllGather | None = None
) -> Batch:
    """Returns the batch with the teacher's log-probs, for the rules that need them."""
    wanted: _Wanted = {
        rule: {call: call for call in view.calls}
        for rule, view in _views(batch, method).items()
        if "teacher" in rule.declared.needs
    }
    if not wanted:
        return batch
    return replace(batch, teacher=Annotations("teacher", _scored(wanted, teacher, all_gather)))


def with_values(
    batch: Batch,
    method: Method,
    critic: Score,
    encode: Callable[[str], list[int]],
    limit: int,
    all_gather: AllGather | None = None,
) -> Batch:
    """Returns the batch with the critic's values. `limit` is the most tokens that it reads."""
    wanted: _Wanted = {}
    for rule, view in _views(batch, method).items():
        if critic_inputs := rule.declared.critic_inputs:
            inputs = critic_inputs(view, encode).items()
            wanted[rule] = {key: _as_call(shown, limit) for key, shown in inputs}
        elif "critic" in rule.declared.needs:
            wanted[rule] = {call: call for call in view.calls}
    values = Annotations("critic", _scored(wanted, critic, all_gather))
    read = {key: call for calls in wanted.values() for key, call in calls.items()}
    return replace(batch, values=values, critic_inputs=read)


def _views(batch: Batch, method: Method) -> dict[BoundRule, Batch]:
    """Returns the batch as each rule will see it on this host."""
    views = batch_of_each(batch, method.rule_of).items()
    return {rule: view.local_part() if _is_local(rule) else view for rule, view in views}


def _is_local(rule: BoundRule) -> bool:
    return rule.declared.reach == "tree"


def _scored(
    wanted: _Wanted, score: Score, all_gather: AllGather | None
) -> dict[Hashable, np.ndarray]:
    """Returns the wanted scores. What every host wants is dealt out among them, and gathered."""
    local = [call for rule in wanted if _is_local(rule) for call in wanted[rule].values()]
    common = [call for rule in wanted if not _is_local(rule) for call in wanted[rule].values()]
    dealt = dealt_out(common, all_gather)
    scores = dict(score([*local, *dealt]))
    if all_gather and common:
        of_hosts = all_gather([scores[call].tolist() for call in dealt])
        gathered = (np.array(of_call) for of_host in of_hosts for of_call in of_host)
        scores |= zip(common, gathered, strict=True)
    return {key: scores[call] for calls in wanted.values() for key, call in calls.items()}


def _as_call(shown: Call | Sequence[int], limit: int) -> Call:
    """Returns ids as a call with one value, after them. Too long a history loses its middle."""
    if isinstance(shown, Call):
        return shown
    if isinstance(shown, str) or not len(shown):
        raise UserError(f"The critic reads a call or some token ids, and not {shown!r}.")
    ids = tuple(shown)
    if len(ids) >= limit:
        ids = ids[: limit // 2 - 1] + ids[-(limit // 2) :]
    return Call("critic", Reply("", ids=(0,)), prompt=ids)
