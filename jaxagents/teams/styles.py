"""Each shipped team has its prompts in a style for each size of model."""

from collections.abc import Mapping
from typing import TypeVar

from jaxagents.types.errors import unknown

T = TypeVar("T")


def style_named(styles: Mapping[str, T], name: str) -> T:
    if name not in styles:
        raise unknown("prompt style", name, styles)
    return styles[name]
