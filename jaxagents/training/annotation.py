"""Adds the teacher's log-probs and the critic's values to a batch, so that credit is pure."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxagents.credit.assignment import batch_of_each
from jaxagents.credit.rules import Batch
from jaxagents.training.method import BoundRule, Method
from jaxagents.training.model import Models
from jaxagents.training.sharing import Share, dealt_out
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Annotations, Call, Reply

Score = Callable[[Sequence[Call]], Mapping[Call, np.ndarray]]
"""A number for each token of each call's reply."""


def with_teacher(batch: Batch, method: Method, teacher: Score, share: Share | None = None) -> Batch:
    wanted = {
        rule: {call: call for call in _seen_by(rule, own).calls}
        for rule, own in batch_of_each(batch, method.rule_of).items()
        if "teacher" in rule.needs
    }
    return (
        replace(batch, teacher=Annotations("teacher", _scored(wanted, teacher, share)))
        if wanted
        else batch
    )


def with_values(
    batch: Batch,
    method: Method,
    critic: Score,
    encode: Callable[[str], list[int]],
    limit: int,
    share: Share | None = None,
) -> Batch:
    """`limit` is the most tokens that the critic reads at once."""
    wanted: dict[BoundRule, Mapping[Any, Call]] = {}
    for rule, own in batch_of_each(batch, method.rule_of).items():
        if rule.critic_inputs:
            inputs = rule.critic_inputs(_seen_by(rule, own), encode).items()
            wanted[rule] = {key: _as_call(shown, limit) for key, shown in inputs}
        elif "critic" in rule.needs:
            wanted[rule] = {call: call for call in _seen_by(rule, own).calls}
    values = Annotations("critic", _scored(wanted, critic, share))
    read = {key: call for some in wanted.values() for key, call in some.items()}
    return replace(batch, values=values, critic_inputs=read)


def refuse_unreadable(models: Models, method: Method) -> None:
    """The critic is a copy of `model.name`, and knows only that model's ids."""
    reads_all = any(rule.critic_inputs for rule in method.rules)
    for key, model in models.items():
        if model.chat.vocabulary.name and (model.trained or reads_all):
            raise UserError(
                f"The critic cannot read the calls of {key!r}, whose model has another tokenizer "
                "than model.name. Use a credit rule that needs no critic."
            )


def _seen_by(rule: BoundRule, batch: Batch) -> Batch:
    return batch.own_part() if rule.reach == "tree" else batch


def _scored(
    wanted: Mapping[BoundRule, Mapping[Any, Call]], score: Score, share: Share | None
) -> dict[Hashable, np.ndarray]:
    """What every host wants is dealt out among them, and the scores are shared."""
    own = [c for rule, some in wanted.items() if rule.reach == "tree" for c in some.values()]
    common = [c for rule, some in wanted.items() if rule.reach != "tree" for c in some.values()]
    dealt = dealt_out(common, share)
    scores = dict(score([*own, *dealt]))
    if share and common:
        everyone = (
            one for some in share([scores[call].tolist() for call in dealt]) for one in some
        )
        scores |= zip(common, map(np.array, everyone), strict=True)
    return {key: scores[call] for some in wanted.values() for key, call in some.items()}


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
