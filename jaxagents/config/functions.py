"""Names a config's functions for a run folder, and finds them again by those names."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxagents.support.secrets import refuse_hidden
from jaxagents.types.errors import UserError, unknown

IN_MEMORY = "<in memory>"
_importing: list[Path] = []


def reference_to(function: Any) -> str:
    """Returns `module:name` or `file.py:name`. A notebook's function is marked as in memory."""
    if isinstance(function, str):
        where, colon, name = function.rpartition(":")
        return f"{Path(where).resolve()}:{name}" if colon and where.endswith(".py") else function
    name = getattr(function, "__qualname__", type(function).__name__)
    module = sys.modules.get(getattr(function, "__module__", ""))
    file = getattr(module, "__file__", None)
    if not (module and file and getattr(module, name, None) is function):
        return f"{IN_MEMORY}:{name}"
    # A lone script or module can be imported only from its own folder, so its path is kept.
    return f"{module.__name__ if module.__package__ else Path(file).resolve()}:{name}"


def resolve(key: str, value: Any, built_in: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """Returns the function that a config key holds or names. `built_in` are the shipped ones."""
    if callable(value):
        return value
    if built_in and ":" not in value:
        if value not in built_in:
            raise unknown(key, value, built_in)
        return built_in[value]
    where, _, name = value.rpartition(":")
    if where == IN_MEMORY:
        raise _not_stored(key, "was not defined at the top level of a file")
    if not where:
        raise UserError(f"{key} must be a function, 'module:name' or 'file.py:name'.")
    try:
        module = import_file(Path(where)) if where.endswith(".py") else import_module(where)
        return reduce(getattr, name.split("."), module)  # type: ignore[return-value]
    except (ImportError, AttributeError) as error:
        raise UserError(f"Cannot import {key} from {value!r}: {error}") from error


def _not_stored(key: str, reason: str) -> UserError:
    return UserError(
        f"The run's {key} {reason}, so the run folder does not hold it. "
        f"Pass it again, as in jaxagents.load(folder, {{{key!r}: ...}})."
    )


def import_module(name: str) -> ModuleType:
    """Imports a module that is installed, or that is in the working folder."""
    # A console script, unlike `python`, does not look in the working folder.
    if "" not in sys.path:
        sys.path.append("")
    return importlib.import_module(name)


def import_file(path: Path) -> ModuleType:
    """Imports a Python file by its path, once for each version of its text."""
    path = path.expanduser().resolve()
    if not path.is_file():
        raise UserError(f"{path} does not exist.")
    if getattr(sys.modules["__main__"], "__file__", None) == str(path):
        return sys.modules["__main__"]
    digest = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]
    name = f"_user_{digest}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if not (spec and spec.loader):
            raise UserError(f"{path} is not a Python file.")
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        _importing.append(path)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            _importing.pop()
    return sys.modules[name]


def refuse_while_importing() -> None:
    """Refuses to train from a file that is only being imported, which would never end."""
    if _importing:
        raise UserError(
            f"{_importing[-1]} starts training when it is imported for its team. "
            'Put that call under `if __name__ == "__main__":`.'
        )


def with_options(function: Callable, options: Mapping[str, Any], key: str) -> Callable[..., Any]:
    """Returns the function with a section of options as its keyword arguments."""
    refuse_hidden(options, key)
    for name, value in options.items():
        if isinstance(value, str) and value.startswith(IN_MEMORY):
            raise _not_stored(f"{key}.{name}", "is not JSON")
    parameters = inspect.signature(function).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        for name in options.keys() - parameters.keys():
            known = [f"{key}.{p.name}" for p in parameters.values() if p.default is not p.empty]
            raise unknown("config key", f"{key}.{name}", known)
    return partial(function, **options) if options else function
