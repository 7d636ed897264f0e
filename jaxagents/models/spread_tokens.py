"""Lets the devices along the mesh's `context` axis share the tokens of one pack.

Most of a layer treats each token alone, so each device runs it on its own stretch of the pack.
Attention and the recurrence need the whole pack, but treat each head alone. Around them the devices
trade tokens for heads, as in DeepSpeed-Ulysses (Jacobs et al. 2023). So every device sees the whole
trie, wherever it forks, and all have the same work.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxagents.models.delta import DeltaInputs
from jaxagents.models.layer import Attend, Recur
from jaxagents.models.sharding import ROWS, TOKENS, per_device, with_context


def _by_heads(mesh: Mesh, axis: str | None, x: jax.Array) -> jax.Array:
    """Reshards [tokens, heads, ...] so that a device has all of a pack's tokens, and few heads."""
    trade = partial(
        jax.lax.all_to_all, axis_name="context", split_axis=1, concat_axis=0, tiled=True
    )
    before, after = PartitionSpec(TOKENS, axis), PartitionSpec(ROWS, with_context(axis))
    return per_device(trade, mesh, before, after)(x)


def _by_tokens(mesh: Mesh, axis: str | None, x: jax.Array) -> jax.Array:
    """Undoes `_by_heads`."""
    trade = partial(
        jax.lax.all_to_all, axis_name="context", split_axis=0, concat_axis=1, tiled=True
    )
    before, after = PartitionSpec(ROWS, with_context(axis)), PartitionSpec(TOKENS, axis)
    return per_device(trade, mesh, before, after)(x)


def attending_across(mesh: Mesh, axis: str | None, attend: Attend) -> Attend:
    """Returns `attend` for tokens that are spread. `axis` is any that already splits the heads."""
    devices = mesh.shape["context"]

    def spread(
        q: jax.Array, k: jax.Array, v: jax.Array, window: Any = None, sinks: Any = None
    ) -> jax.Array:
        # Devices whose query heads share a key head each get a copy of it.
        copies = devices // math.gcd(k.shape[1] // (mesh.shape[axis] if axis else 1), devices)
        k, v = (jnp.repeat(x, copies, axis=1) for x in (k, v))
        q, k, v = (_by_heads(mesh, axis, x) for x in (q, k, v))
        return _by_tokens(mesh, axis, attend(q, k, v, window, sinks))

    return attend if devices == 1 else spread


def recurring_across(mesh: Mesh, axis: str | None, recur: Recur) -> Recur:
    """Returns `recur` for tokens that are spread. `axis` is any that already splits the heads."""

    def spread(inputs: DeltaInputs) -> jax.Array:
        of_tokens = ("mixed", "rate", "log_decay")
        traded = {name: _by_heads(mesh, axis, getattr(inputs, name)) for name in of_tokens}
        return _by_tokens(mesh, axis, recur(inputs._replace(**traded)))

    return recur if mesh.shape["context"] == 1 else spread


def dealt(mesh: Mesh, rows: Any) -> Any:
    """Deals arrays of [tries, rows, ...] out as [tries * devices, rows / devices, ...].

    A pack's trained rows come first, so they are dealt in turn, and each device gets its share.
    """
    devices = mesh.shape["context"]

    def deal(x: jax.Array) -> jax.Array:
        by_device = x.reshape(len(x), -1, devices, *x.shape[2:]).swapaxes(1, 2)
        layout = NamedSharding(mesh, PartitionSpec(TOKENS))
        return jax.lax.with_sharding_constraint(jax.lax.collapse(by_device, 0, 2), layout)

    return rows if devices == 1 else jax.tree.map(deal, rows)


def collected(mesh: Mesh, rows: Any) -> Any:
    """Undoes `dealt`, for arrays of one number a row."""
    devices = mesh.shape["context"]

    def collect(x: jax.Array) -> jax.Array:
        return jax.lax.collapse(x.reshape(-1, devices, x.shape[1]).swapaxes(1, 2), 1, 3)

    return rows if devices == 1 else jax.tree.map(collect, rows)


def states_at(mesh: Mesh, hidden: jax.Array, sources: jax.Array) -> jax.Array:
    """Returns the states of `hidden` [tries, tokens, width] at `sources`, which are `dealt`."""
    look_up = jax.vmap(lambda states, indices: states[indices])
    if mesh.shape["context"] == 1:
        return look_up(hidden, sources)

    def on_device(states: jax.Array, indices: jax.Array) -> jax.Array:
        return look_up(jax.lax.all_gather(states, "context", axis=1, tiled=True), indices)

    spec = PartitionSpec(ROWS, "context")
    by_device = sources.reshape(len(hidden), mesh.shape["context"], -1)
    return jax.lax.collapse(per_device(on_device, mesh, spec, spec)(hidden, by_device), 0, 2)
