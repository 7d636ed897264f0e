"""Generated worlds, each with the words of a tiny model that can learn in it."""

from collections.abc import Callable
from typing import NamedTuple

from jaxagents.demo.worlds import diary, errands, houses, nim, sums, survey, workshop
from jaxagents.types.errors import unknown
from jaxagents.types.tree import Task


class _World(NamedTuple):
    """Holds a function from a split's name to its tasks, and every word that the world uses."""

    tasks: Callable[[str], list[Task]]
    words: list[str]


PREFIX = "world:"
_WORLDS = {
    "houses": _World(houses.tasks, houses.WORDS),
    "errands": _World(errands.tasks, errands.WORDS),
    "texts": _World(workshop.texts, workshop.WORDS),
    "programs": _World(workshop.programs, workshop.WORDS),
    "nim": _World(nim.tasks, nim.WORDS),
    "diary": _World(diary.tasks, diary.WORDS),
    "survey": _World(survey.tasks, survey.WORDS),
    "sums": _World(sums.tasks, []),  # It is for a real model.
}
_SPLITS = ("train", "test", "tune")


def world_tasks(name: str) -> list[Task]:
    """Returns the tasks that `[WORLD/]SPLIT` names, as in `nim/test`. The default is `houses`."""
    world, _, split = name.rpartition("/")
    if split not in _SPLITS:
        raise unknown("split of the generated world", split, _SPLITS)
    return _world(world).tasks(split)


def words_of(world: str) -> list[str]:
    """Returns the words that a world's tiny model needs a token for."""
    return _world(world).words


def _world(name: str) -> _World:
    if name and name not in _WORLDS:
        raise unknown("generated world", name, _WORLDS)
    return _WORLDS[name or "houses"]
