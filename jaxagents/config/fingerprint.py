"""What a team's or a reward's code consists of, so that an edit to it can be noticed."""

import dis
import hashlib
import importlib.util
import inspect
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from numbers import Number
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxagents.support.secrets import distinctive, secrets_in

_SCORING = tuple(f"jaxagents.{name}" for name in ("teams", "scorers", "tools", "demo"))
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
_MUTATORS |= {"pop", "popleft", "popitem", "remove", "discard", "clear"}


class Fingerprint:
    """The functions' bytecode, and the helpers and values that it names, in the same project.

    It needs no source, so it also covers a notebook's functions, and passes over comments. What
    the code itself writes to, such as a cache or a counter, is state and is left out.
    """

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self.strings: set[str] = set()
        """Those that the code spells out, such as the names of its roles."""
        self._hash, self._seen = hashlib.sha256(), dict[int, Any]()
        self._written, self._data = set[str](), deque[tuple[str, Any]]()
        roots = list(functions)
        modules = (getattr(getattr(root, "func", root), "__module__", "") for root in roots)
        self._packages = {str(module).partition(".")[0] for module in modules}
        for root in roots:
            self._add(root)
        while self._data:  # After the code, which tells what is state.
            name, value = self._data.popleft()
            is_key = isinstance(value, str) and value in distinctive(secrets_in(value, name))
            if not (name in self._written or is_key):
                self._add(value)
        self.digest = self._hash.hexdigest()[:16]

    def _add(self, value: Any, names: tuple[str, ...] = ()) -> None:
        if isinstance(value, str):
            self.strings.add(value)
        if isinstance(value, str | bytes | Number | np.generic | range):
            self._hash.update(repr(value).encode())
        elif isinstance(value, ModuleType):
            if self._is_own(value.__name__):
                self._add_named(vars(value), names, modules=False)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            for part in self._parts(value):
                self._add(part)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, dict | MappingProxyType | ConfigDict):
            yield from (part for pair in value.items() for part in pair)
        elif isinstance(value, list | tuple | set | frozenset):
            yield from value if isinstance(value, list | tuple) else sorted(value, key=repr)
        elif isinstance(value, np.ndarray):
            yield value.tolist() if value.dtype.hasobject else value.tobytes()
        elif isinstance(value, re.Pattern):
            yield from (value.pattern, value.flags)
        elif isinstance(value, CodeType):
            yield from (value.co_code, *value.co_consts, " ".join(value.co_names).encode())
        elif isinstance(value, partial):
            yield from (value.func, *value.args)
            self._add_named(value.keywords)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property | cached_property):
            yield value.fget if isinstance(value, property) else value.func
        elif isinstance(value, FunctionType):
            if self._is_own(value.__globals__.get("__name__", "")):
                self._add_function(value)
            yield getattr(value, "__wrapped__", None)
        elif isinstance(value, type):
            if self._is_own(value.__module__):
                yield from value.__bases__
                own = vars(value).items()
                self._add_named({n: one for n, one in own if callable(one) or n[:2] != "__"})
        else:
            yield from (inspect.getattr_static(value, "__wrapped__", None), type(value))
            if isinstance(value, staticmethod | classmethod):
                yield value.__func__
            if isinstance(value, SimpleNamespace | Namespace) or self._is_own(
                type(value).__module__
            ):
                self._add_named(getattr(value, "__dict__", {}))

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        codes = list(_nested(code))
        names = tuple(name for one in codes for name in one.co_names)
        if code.co_name not in ("__init__", "__post_init__"):
            self._written.update(name for one in codes for name in _written_by(one))
        self._add(code)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._add(default)
        self._add_named(function.__globals__, names)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # A variable that has no value yet.
                self._add_named({name: cell.cell_contents}, (name, *names))
        for one in codes:
            for module in _imported_by(one):
                self._add_unimported(module, function.__globals__.get("__package__"))

    def _add_unimported(self, module: str, package: str | None) -> None:
        """A module that a function imports when it runs counts whole, and is not run for this."""
        with suppress(ImportError, ValueError, SyntaxError, AttributeError):
            name = importlib.util.resolve_name(module, package)
            top: Any = importlib.util.find_spec(name.partition(".")[0])
            if self._is_own(name, top.origin):
                spec: Any = importlib.util.find_spec(name)
                self._add(spec.loader.get_code(name))

    def _add_named(
        self, space: Mapping[str, Any], names: tuple[str, ...] | None = None, modules: bool = True
    ) -> None:
        for name in list(space) if names is None else [n for n in names if n in space]:
            if isinstance(value := space[name], ModuleType):
                if modules:
                    self._add(value, names or ())
            elif callable(value):
                self._add(value)
            elif not name.startswith("__"):  # `__file__` and `__name__` change when a file moves.
                self._data.append((name, value))

    def _is_own(self, module: str, file: str | None = None) -> bool:
        if (package := module.partition(".")[0]) == "jaxagents":
            return module.startswith(_SCORING)
        if package in sys.stdlib_module_names and package != "__main__":
            return False
        file = file or getattr(sys.modules.get(module), "__file__", None) or ""
        return package in self._packages or "-packages" not in file


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested(inner)


def _written_by(code: CodeType) -> Iterator[str]:
    """The variables and attributes that it assigns to, or changes in place."""
    # `a.b[k] = v` and `a.b.append(v)` start in the same column as the load of `a.b`.
    loaded: dict[tuple, str] = {}
    for one in dis.get_instructions(code):
        start = (one.positions.lineno, one.positions.col_offset) if one.positions else ()
        mutates = one.opname in ("LOAD_METHOD", "LOAD_ATTR") and one.argval in _MUTATORS
        if (mutates or one.opname == "STORE_SUBSCR") and start in loaded:
            yield loaded[start]
        elif one.opname in _LOADS:
            loaded[start] = one.argval
        elif one.opname in ("STORE_GLOBAL", "STORE_ATTR") or (
            one.opname == "STORE_DEREF" and one.argval in code.co_freevars
        ):
            yield one.argval


def _imported_by(code: CodeType) -> Iterator[str]:
    steps = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for level, one in zip(steps, steps[2:], strict=False):
        if one.opname == "IMPORT_NAME":
            yield "." * level.argval + one.argval
