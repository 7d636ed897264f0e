"""Records the experts that each token in the pool went to, for the trainer to replay."""

import jax
import numpy as np

from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.pool import slots_in


def as_routes(experts: np.ndarray) -> np.ndarray:
    """Turns experts [..., layers, chosen] into a `bytes` for each token, which calls can share."""
    flat = np.ascontiguousarray(experts.reshape(*experts.shape[:-2], -1))
    return flat.view(f"V{flat.shape[-1] * flat.itemsize}")[..., 0].astype(object)


class RouteLog:
    """Keeps the routes of each slot of the pool, so that a cached prefix brings its own."""

    def __init__(self, pages: int, page: int) -> None:
        self._page = page
        self._by_slot = np.empty(pages * page, object)
        self._on_device: list[tuple[np.ndarray, jax.Array]] = []

    def note_prefill(self, slots: np.ndarray, experts: jax.Array) -> None:
        """Notes a prefill's `experts` [tokens, layers, chosen], without waiting for them."""
        self._on_device.append((slots, experts))

    def fetch(self) -> None:
        """Brings the routes of the noted prefills to the host."""
        for slots, experts in jax.device_get(self._on_device):
            self._by_slot[slots] = as_routes(experts)
        self._on_device = []

    def finish(self, call: LiveCall) -> None:
        """Puts the prompt's routes before those that a call decoded, and stores them by slot."""
        routes = call.completion.routes
        prefix = slots_in(call.held.prefix, 0, len(call.request.prompt) - 1, self._page)
        routes[:0] = self._by_slot[prefix].tolist()
        start = call.held.shared * self._page
        unshared = slots_in(call.held.pages, start, len(routes), self._page)
        self._by_slot[unshared] = np.array(routes[start:], object)
