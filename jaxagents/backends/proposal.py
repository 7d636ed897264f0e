"""Searches for a mesh on which a run fits, and for the devices that it would take."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import product

from jaxagents.backends.placement import Placement
from jaxagents.types.errors import UserError

MOST_DEVICES = 1024

Place = Callable[[int, Mapping[str, int]], Placement]
"""Places a run on so many devices, with some keys of its `mesh` section changed."""


def propose(
    place: Place, devices: int, per_host: int, limit: float
) -> tuple[int, Placement] | None:
    """Returns the fewest devices, from `devices` on, that the run fits, and its placement there.

    The config's own mesh comes first, and then those that exchange the least. One that leaves room
    for many calls wins. Failing that, any will do whose peak is within `limit` bytes. The result is
    None if not even `MOST_DEVICES` are enough.
    """
    own = place(devices, {})
    experts = math.gcd(*(peer.arch.experts.total for peer in own.peers if peer.arch.experts))
    while devices <= MOST_DEVICES:
        group = math.gcd(devices - own.config.mesh.sampler_devices, per_host)
        tight = []
        for changes in ({}, *_meshes(group, experts or 1)):
            with suppress(UserError):  # Such as for an axis that does not divide the heads.
                placement = place(devices, changes)
                peak = placement.memory().peak
                if peak <= placement.backend.memory and not placement.cramped():
                    return devices, placement
                if peak <= limit:
                    tight.append((peak, placement))
        if tight:
            return devices, min(tight, key=lambda pair: pair[0])[1]
        devices = 2 ** devices.bit_length()
    return None


def _meshes(group: int, experts: int) -> Iterator[dict[str, int]]:
    """Yields the ways to divide a host's `group` of devices, with the fewest on one pack first.

    Experts are spread over the rest, since tokens are far fewer bytes to move than experts are.
    """
    sizes = [size for size in range(1, group + 1) if group % size == 0]
    for tensor, context in sorted(product(sizes, sizes), key=math.prod):
        if group % (tensor * context) == 0:
            expert = math.gcd(experts, group // (tensor * context))
            yield {"data": 1, "fsdp": -1, "expert": expert, "context": context, "tensor": tensor}
