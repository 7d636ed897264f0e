"""Generated worlds, each with the words of a tiny model that can learn in it."""

from types import ModuleType

from jaxagents.errors import unknown
from jaxagents.tasks.worlds import errands, houses
from jaxagents.tree import Task

PREFIX = "world:"
_WORLDS = {"houses": houses, "errands": errands}
_SPLITS = ("train", "test", "tune")


def world_tasks(name: str) -> list[Task]:
    """`name` is `[WORLD/]SPLIT`."""
    world, _, split = name.rpartition("/")
    if split not in _SPLITS:
        raise unknown("split of the generated world", split, _SPLITS)
    return _world(world).tasks(split)


def words_of(world: str) -> list[str]:
    return _world(world).WORDS


def _world(name: str) -> ModuleType:
    if name and name not in _WORLDS:
        raise unknown("generated world", name, _WORLDS)
    return _WORLDS[name or "houses"]
