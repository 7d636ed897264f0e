"""The experts that each token in the pool went to, for the trainer to replay."""

import jax
import numpy as np

from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.pool import slots_in


def as_routes(experts: np.ndarray) -> np.ndarray:
    """[..., layers, chosen] to one `bytes` for each token, which its calls all share."""
    flat = np.ascontiguousarray(experts.reshape(*experts.shape[:-2], -1))
    return flat.view(f"V{flat.shape[-1] * flat.itemsize}")[..., 0].astype(object)


class RouteLog:
    def __init__(self, pages: int, page: int) -> None:
        self._page, self._by_slot = page, np.empty(pages * page, object)
        self._on_device: list[tuple[np.ndarray, jax.Array]] = []

    def note_prefill(self, slots: np.ndarray, experts: jax.Array) -> None:
        self._on_device.append((slots, experts))

    def fetch(self) -> None:
        for slots, experts in jax.device_get(self._on_device):
            self._by_slot[slots] = as_routes(experts)
        self._on_device = []

    def finish(self, call: LiveCall) -> None:
        """Puts its prefix's routes before those that it decoded, and notes all for its pages."""
        held, done, page = call.held, call.completion, self._page
        prefix = slots_in(held.prefix, 0, len(call.request.prompt) - 1, page)
        done.routes[:0] = self._by_slot[prefix].tolist()
        own = slots_in(held.pages, held.shared * page, len(done.routes), page)
        self._by_slot[own] = np.array(done.routes[held.shared * page :], object)
