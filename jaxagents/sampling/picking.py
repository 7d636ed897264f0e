"""Follows `Choices` on the device, so that a reply among options needs no visit to the host.

Such a reply picks several different options in turn. Each pick is an option's tokens and then a
terminator, which is the separator, or the end after the last pick.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.models.buckets import set_width
from jaxagents.sampling.live_call import LiveCall

_NONE, _TERMINATOR = -1, -2


class Picking(NamedTuple):
    """Holds each option's next tokens, as far as one dispatch can get. A free row has none."""

    onward: Any  # [rows, options, steps]: of the options that the pick in progress may become
    unpicked: Any  # [rows, options, steps]: from the start, of those that a later pick may be
    left: Any  # [rows]: picks to finish
    terminators: Any  # [rows, 2]: the separator and the end

    @classmethod
    def of(cls, calls: Sequence[LiveCall], rows: int, steps: int) -> "Picking":
        """Returns the state of `calls` as they stand, padded to `rows`."""
        by_row = {n: call.request.choices for n, call in enumerate(calls) if call.request.choices}
        width = set_width(max((len(choices.options) for choices in by_row.values()), default=0))
        onward, unpicked = np.full((2, rows, width, steps), _NONE, np.int32)
        left = np.zeros(rows, np.int32)
        terminators = np.zeros((rows, 2), np.int32)
        for row, choices in by_row.items():
            picked, begun = choices.progress(calls[row].completion.ids)
            left[row] = choices.count - len(picked)
            terminators[row] = choices.separator, choices.end
            for index, option in enumerate(choices.options):
                path = (*option, _TERMINATOR)
                if index not in picked:
                    unpicked[row, index, : len(path)] = path[:steps]
                    if option[: len(begun)] == begun:
                        rest = path[len(begun) :][:steps]
                        onward[row, index, : len(rest)] = rest
        return cls(onward, unpicked, left, terminators)

    def allowed(self) -> jax.Array:
        """Returns the ids that may come next, as [rows, options] with -1 for none."""
        terminator = jnp.where(self.left == 1, self.terminators[:, 1], self.terminators[:, 0])
        following = self.onward[..., 0]
        return jnp.where(following == _TERMINATOR, terminator[:, None], following)

    def after(self, tokens: jax.Array) -> "Picking":
        """Returns the state once each row has drawn its one of `tokens` [rows]."""
        matches = self.allowed() == tokens[:, None]
        complete = matches & (self.onward[..., 0] == _TERMINATOR)
        picked = complete & (complete.cumsum(-1) == 1)
        unpicked = jnp.where(picked[..., None], _NONE, self.unpicked)
        shifted = jnp.pad(self.onward[..., 1:], ((0, 0), (0, 0), (0, 1)), constant_values=_NONE)
        onward = jnp.where(matches[..., None], shifted, _NONE)
        has_picked = picked.any(-1)
        onward = jnp.where(has_picked[:, None, None], unpicked, onward)
        return Picking(onward, unpicked, self.left - has_picked, self.terminators)

    def settled(self) -> jax.Array:
        """Says, for each row with options, whether the rest of its reply needs no model."""
        possible, unpicked = ((x[..., 0] != _NONE).sum(-1) for x in (self.onward, self.unpicked))
        return (self.left == 0) | ((possible == 1) & ((self.left == 1) | (unpicked <= 2)))
