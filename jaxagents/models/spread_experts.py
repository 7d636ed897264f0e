"""Runs a layer's experts when each device along the mesh's `expert` axis holds some of them.

Tokens travel, and weights stay. A device receives the tokens of all the others, runs the ones that
chose its experts, and each token's outputs are summed on the device that it came from.

A router may send a device any number of rows, and none may be dropped. Buffers for the worst case
would be as large as those of all the devices together. So a device works in rounds of a fixed
size, and takes as many as its rows need. On a GPU, each round's test waits for the host.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents.models.buckets import ceil_div

_ROUNDS_WHEN_EVEN = 2
"""A device with an average load takes this many rounds. More would waste less on padding."""

_Mlp = Callable[[Any, jax.Array, jax.Array], jax.Array]
"""Takes a device's weights, rows sorted by expert and the groups' sizes, and gives the outputs."""


class _Work(NamedTuple):
    """Lists the choices of all the tokens, with this device's first and sorted by expert."""

    choices: jax.Array  # [rounds, size]: indices into the flattened [tokens, chosen]
    ends: jax.Array  # [experts]: where each expert's choices end

    @property
    def rounds(self) -> jax.Array:
        """Returns how many rounds hold one of this device's choices."""
        return ceil_div(self.ends[-1], self.choices.shape[1])

    def round(self, index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns a round's choices [size], which of them are real, and its groups' sizes."""
        size = self.choices.shape[1]
        ends = jnp.clip(self.ends - index * size, 0, size)
        # Padding joins the last group, as a kernel leaves rows past that undefined.
        sizes = jnp.diff(ends.at[-1].set(size), prepend=0)
        return self.choices[index], jnp.arange(size) < ends[-1], sizes


def spread_experts(
    mlp: _Mlp, weights: Any, x: jax.Array, routes: jax.Array, gates: jax.Array
) -> jax.Array:
    """Returns the experts' output for one device's tokens `x` [tokens, width].

    It runs on each device, with that device's `weights`. `routes` and `gates` are [tokens, chosen].
    """
    size = ceil_div(routes.size, _ROUNDS_WHEN_EVEN)
    x, routes, gates = (jax.lax.all_gather(a, "expert", tiled=True) for a in (x, routes, gates))
    held = len(weights["gate"])
    here = routes.ravel() - jax.lax.axis_index("expert") * held
    here = jnp.where(here < 0, held, here)
    ends = (here[:, None] == jnp.arange(held)).sum(0, dtype=jnp.int32).cumsum()
    choices = jnp.pad(jnp.argsort(here), (0, -len(here) % size)).reshape(-1, size)
    out = _in_rounds(mlp, weights, x, gates, _Work(choices, ends))
    return jax.lax.psum_scatter(out, "expert", tiled=True)


def _gated(
    mlp: _Mlp, is_real: jax.Array, sizes: jax.Array, weights: Any, rows: jax.Array, gates: jax.Array
) -> jax.Array:
    """Returns a round's outputs [size, width] times their gates, in float32. Padding gives 0."""
    return mlp(weights, rows, sizes) * jnp.where(is_real, gates, 0)[:, None]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_rounds(mlp: _Mlp, weights: Any, x: jax.Array, gates: jax.Array, work: _Work) -> jax.Array:
    """Returns what this device's experts add to each of all the tokens, [tokens, width].

    It has its own gradient, because JAX cannot differentiate a loop whose length is data.
    """

    def add_round(index: jax.Array, out: jax.Array) -> jax.Array:
        choices, is_real, sizes = work.round(index)
        tokens = choices // gates.shape[1]
        added = _gated(mlp, is_real, sizes, weights, x[tokens], gates.ravel()[choices])
        return out.at[tokens].add(added)

    zeros = jnp.zeros(x.shape, jnp.float32)
    return jax.lax.fori_loop(0, work.rounds, add_round, zeros).astype(x.dtype)


def _backward(mlp: _Mlp, saved: tuple, d_out: jax.Array) -> tuple:
    weights, x, gates, work = saved

    def add_round(index: jax.Array, totals: tuple) -> tuple:
        choices, is_real, sizes = work.round(index)
        tokens = choices // gates.shape[1]
        inputs = (weights, x[tokens], gates.ravel()[choices])
        pull_back = jax.vjp(partial(_gated, mlp, is_real, sizes), *inputs)[1]
        d_weights, d_rows, d_gates = pull_back(d_out[tokens].astype(jnp.float32))
        return (
            jax.tree.map(jnp.add, totals[0], d_weights),
            totals[1].at[tokens].add(d_rows.astype(jnp.float32)),
            totals[2].at[choices].add(d_gates),
        )

    no_weights = jax.tree.map(jnp.zeros_like, weights)
    zeros = (no_weights, jnp.zeros(x.shape, jnp.float32), jnp.zeros(gates.size, gates.dtype))
    d_weights, d_x, d_gates = jax.lax.fori_loop(0, work.rounds, add_round, zeros)
    return d_weights, d_x.astype(x.dtype), d_gates.reshape(gates.shape), None


_in_rounds.defvjp(lambda mlp, *inputs: (_in_rounds(mlp, *inputs), inputs), _backward)
