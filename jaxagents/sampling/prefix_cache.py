"""Which token of which prefix each slot of the KV pool holds."""

from collections.abc import Sequence

import numpy as np

SCRATCH = 0
"""The slot that padding writes to. No request reads it."""


class PrefixCache:
    """A trie with a slot per token. Slots that no request holds stay cached until needed."""

    def __init__(self, size: int) -> None:
        self._free = list(range(size - 1, SCRATCH, -1))
        # An edge is (parent, token). The parent of a first token is the name of its weights.
        self._slot_of: dict[tuple[int | str, int], int] = {}
        self._edge_of: dict[int, tuple[int | str, int]] = {}
        self._holders = np.zeros(size, np.int32)
        self._holders[SCRATCH] = 1
        self._depth = np.zeros(size, np.int64)
        self._last_used = np.zeros(size, np.int64)
        self._clock = 0

    def acquire(
        self, weights: str, prefix: Sequence[int], extra: int
    ) -> tuple[np.ndarray, int] | None:
        """Holds slots for `prefix` and for `extra` tokens after it, or None if there is no room.

        Returns the slots, and how many of them are cached. The caller fills the rest of the prefix.
        """
        slots: list[int] = []
        parent: int | str = weights
        for token in prefix:
            slot = self._slot_of.get((parent, token))
            if slot is None:
                break
            slots.append(slot)
            parent = slot
        cached, needed = len(slots), len(prefix) + extra - len(slots)
        self._holders[slots] += 1
        if needed > len(self._free) and not self._evict(needed - len(self._free)):
            self._holders[slots] -= 1
            return None
        fresh = [self._free.pop() for _ in range(needed)]
        self._holders[fresh] += 1
        slots += fresh
        for depth in range(cached, len(prefix)):
            self._link(parent, prefix[depth], slots[depth], depth)
            parent = slots[depth]
        return np.array(slots, np.int32), cached

    def release(self, weights: str, tokens: Sequence[int], slots: np.ndarray) -> None:
        """Gives back `slots`, of which the first hold `tokens`. Those stay cached."""
        self._holders[slots] -= 1
        self._clock += 1
        held = slots.tolist()
        path: list[int] = []
        parent: int | str = weights
        for depth, token in enumerate(tokens):
            if (parent, token) not in self._slot_of:
                self._link(parent, token, held[depth], depth)
            elif self._slot_of[parent, token] != held[depth]:
                self._free.append(held[depth])  # A sibling drew the same tokens.
            parent = self._slot_of[parent, token]
            path.append(parent)
        self._last_used[path] = self._clock
        self._free += held[len(tokens) :]

    def _link(self, parent: int | str, token: int, slot: int, depth: int) -> None:
        self._slot_of[parent, token] = slot
        self._edge_of[slot] = (parent, token)
        self._depth[slot] = depth

    def _evict(self, count: int) -> bool:
        idle = np.fromiter(self._edge_of, np.int64)
        idle = idle[self._holders[idle] == 0]
        if len(idle) < count:
            return False
        # A child is never newer than its parent, so this order takes leaves first.
        order = np.lexsort((-self._depth[idle], self._last_used[idle]))
        # Freeing an eighth of the pool at once spares the next requests this sort.
        for slot in idle[order[: max(count, len(self._holders) // 8)]].tolist():
            del self._slot_of[self._edge_of.pop(slot)]
            self._free.append(slot)
        return True
