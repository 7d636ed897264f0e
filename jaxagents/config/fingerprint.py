"""What a team's or a reward's code consists of, so that an edit to it can be noticed."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

_SCORING = tuple(f"jaxagents.{name}" for name in ("teams", "scorers", "tools", "demo"))


class Fingerprint:
    """The functions' bytecode, and the helpers and constants that it names, in the same project.

    It reads no source, so it also covers a notebook's functions, and passes over comments.
    """

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self.strings: set[str] = set()
        """Those that the code spells out, such as the names of its roles."""
        self._hash, self._seen = hashlib.sha256(), dict[int, Any]()
        roots = [getattr(function, "func", function) for function in functions]
        self._packages = {str(getattr(root, "__module__", "")).partition(".")[0] for root in roots}
        for root in roots:
            self._add(root)
        self.digest = self._hash.hexdigest()[:16]

    def _add(self, value: Any, names: tuple[str, ...] = ()) -> None:
        if isinstance(value, str):
            self.strings.add(value)
        if isinstance(value, str | bytes | int | float):
            self._hash.update(repr(value).encode())
        elif isinstance(value, ModuleType):
            if self._is_own(value.__name__):
                self._add_named(vars(value), names, modules=False)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            for part in self._parts(value):
                self._add(part)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Mapping):
            yield from (part for pair in value.items() for part in pair)
        elif isinstance(value, list | tuple | set | frozenset):
            yield from value if isinstance(value, list | tuple) else sorted(value, key=repr)
        elif isinstance(value, CodeType):
            yield from (value.co_code, *value.co_consts, " ".join(value.co_names).encode())
        elif isinstance(value, partial):
            yield from (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, FunctionType):
            if self._is_own(value.__globals__.get("__name__", "")):
                yield from (
                    value.__code__,
                    *(value.__defaults__ or ()),
                    *(value.__kwdefaults__ or {}).values(),
                )
                names = tuple(_names_in(value.__code__))
                self._add_named(value.__globals__, names)
                self._add_named(inspect.getclosurevars(value).nonlocals, names, every=True)
            yield getattr(value, "__wrapped__", None)
        elif isinstance(value, type):
            if self._is_own(value.__module__):
                yield from value.__bases__
                yield from (
                    one for name, one in vars(value).items() if callable(one) or name[0] != "_"
                )
        else:
            yield inspect.getattr_static(value, "__wrapped__", None)
            yield getattr(value, "__func__", None) if inspect.isroutine(value) else type(value)

    def _add_named(
        self,
        space: Mapping[str, Any],
        names: tuple[str, ...],
        modules: bool = True,
        every: bool = False,
    ) -> None:
        for name in space if every else (name for name in names if name in space):
            value = space[name]
            # A list or a dict with a variable's name is state, such as a cache, and not code.
            is_state = isinstance(value, list | dict | set) and not name.isupper()
            if not is_state and (modules or not isinstance(value, ModuleType)):
                self._add(value, names)

    def _is_own(self, module: str) -> bool:
        if (package := module.partition(".")[0]) == "jaxagents":
            return module.startswith(_SCORING)
        if package in sys.stdlib_module_names and package != "__main__":
            return False
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        return package in self._packages or "-packages" not in file


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
