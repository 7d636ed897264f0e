"""Finds the state that a branch misses when a tool's result is served to it from the tree.

Each episode runs the team's function anew, and so has its own copy of every object that the
function makes. A served tool does not run, and leaves that copy as it was. So the objects that a
tool can reach are noted when it runs, and compared by identity with those of a branch.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from jaxagents.types.tree import Call, Passage, Reply, Task

Route = tuple[Any, ...]
"""A Route is the keys that lead to an object from a call's `tool` or its `arguments`."""

_MOST_OBJECTS, _MOST_ITEMS = 256, 64
_STATELESS = (str, bytes, int, float, type(None), type, ModuleType, Call, Passage, Reply, Task)
_WRAPPERS = (FunctionType, MethodType, BuiltinMethodType, partial, CellType)


class ToolState:
    """Holds the objects that one call of a tool can reach, and finds those that hold its state.

    Args:
        tool: The function that is about to be called.
        arguments: Its `(args, kwargs)`.
        library: The episode's own bookkeeping, which is not the tool's state and is not searched.
    """

    def __init__(self, tool: Callable[..., Any], arguments: tuple, library: object) -> None:
        self._objects = reachable({"tool": tool, "arguments": arguments}, library)
        self._before = {route: _contents(value) for route, value in self._objects.items()}
        self._changed: set[Route] = set()
        self._holders: list[Route] = []

    def note_changes(self, result: Any) -> None:
        """Notes which objects hold the state of the tool, once it has run.

        An argument that it returns is served with the result.
        """
        returned = set(map(id, reachable({"result": result}, None).values()))
        self._changed = {
            route
            for route, value in self._objects.items()
            if not _same(self._before[route], _contents(value))
        }
        self._holders = [
            route
            for route, value in self._objects.items()
            if (route in self._changed or _may_hide_state(route, value))
            and not (route[0] == "arguments" and id(value) in returned)
        ]
        self._before = {}

    def missed_by(self, branch: "ToolState") -> Any | None:
        """Returns an object with state of which `branch` has a copy of its own, if there is one."""
        for route in self._holders:
            value, theirs = self._objects[route], branch._objects.get(route)
            on_the_way = (route[:length] for length in range(1, len(route) + 1))
            is_shared = any(self._objects[part] is branch._objects.get(part) for part in on_the_way)
            if not is_shared and (route in self._changed or not _equal(value, theirs)):
                return value
        return None


def reachable(roots: Mapping[str, Any], library: object) -> dict[Route, Any]:
    """Returns the nearest objects that could change, each by the first route that leads to it."""
    objects: dict[Route, Any] = {}
    seen = {id(library)}
    waiting: deque[tuple[Route, Any]] = deque(((key,), value) for key, value in roots.items())
    while waiting and len(objects) < _MOST_OBJECTS:
        route, value = waiting.popleft()
        if id(value) not in seen and not _is_constant(value):
            seen.add(id(value))
            objects[route] = value
            waiting += (((*route, key), part) for key, part in _parts(value).items())
    return objects


def _is_constant(value: Any) -> bool:
    """Says whether a value cannot hold state.

    What is hashed by value, such as a path or a date, is taken never to change.
    """
    if isinstance(value, _STATELESS):
        return True
    if isinstance(value, (tuple, *_WRAPPERS)) or dataclasses.is_dataclass(value):
        return False
    return type(value).__hash__ not in (None, object.__hash__)


def _parts(value: Any) -> dict[Any, Any]:
    """Returns what an object holds, or of a large collection the first items."""
    if isinstance(value, dict):
        return dict(list(islice(value.items(), _MOST_ITEMS)))
    if isinstance(value, list | tuple | set | deque):
        return dict(enumerate(list(islice(value, _MOST_ITEMS))))
    if isinstance(value, FunctionType):
        return dict(enumerate((*(value.__closure__ or ()), *(value.__defaults__ or ()))))
    if isinstance(value, MethodType | BuiltinMethodType):
        return {"__self__": value.__self__}
    if isinstance(value, partial):
        return {"tool": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, CellType):
        with suppress(ValueError):  # It has no value yet.
            return {"contents": value.cell_contents}
    slots = (
        name
        for kind in type(value).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and "__slots__" in vars(kind)
    )
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})


def _contents(value: Any) -> list[Any]:
    """Returns what tells whether an object has changed, one level deep."""
    if isinstance(value, np.ndarray):
        return [value.flat[: _MOST_ITEMS**2].tobytes()]
    if isinstance(value, dict | list | set | deque | bytearray):
        items = value.values() if isinstance(value, dict) else value
        return [len(value), *list(islice(items, _MOST_ITEMS**2))]
    return list(_parts(value).values())


def _same(before: list[Any], after: list[Any]) -> bool:
    """Says whether two results of `_contents` have the same objects, or equal numbers and bytes."""
    return len(before) == len(after) and all(
        a is b or (isinstance(a, bytes | int) and type(a) is type(b) and a == b)
        for a, b in zip(before, after, strict=True)
    )


def _equal(value: Any, other: Any) -> bool:
    with suppress(ValueError, TypeError):  # It holds an array.
        return bool(value == other)
    return False


def _may_hide_state(route: Route, value: Any) -> bool:
    """Says whether an object's state may lie where we cannot look, as in a folder or a database."""
    if isinstance(value, (*_WRAPPERS, dict, list, tuple, set, deque, bytearray, np.ndarray)):
        return False
    is_opaque = not (hasattr(value, "__dict__") or hasattr(value, "__slots__"))
    is_the_tool = route[-1] in ("tool", "__self__")
    return is_opaque or (is_the_tool and bool(_parts(value)))
