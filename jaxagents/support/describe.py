"""Describes any value as JSON text, so that it can be compared, hashed or logged."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxagents.types.tree import Reply


def name_of(function: Any) -> str:
    """Returns the name of a function, of a partial's function, or else of an object's class."""
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def describe(value: Any) -> str:
    """Returns JSON text that is the same for equal values, whichever episode built them.

    A reply becomes its text, and a dataclass its fields. Any other object that JSON cannot hold
    becomes its repr, or its name if the repr holds a memory address.
    """
    return json.dumps(_plain(value), ensure_ascii=False)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Reply):
        return value.text
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.kind in "biuf" else _plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return name_of(value) if " at 0x" in (text := repr(value)) else text
