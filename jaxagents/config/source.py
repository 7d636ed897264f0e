"""Reads the source text of a config's functions, to notice an edit and to find role names."""

import ast
import difflib
import hashlib
import inspect
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jaxagents.support.garbage import safe_parsing

_NO_SOURCE = (OSError, TypeError)
"""`inspect` raises these for a built-in function, or for one that was typed at a prompt."""


def files_digest(functions: Iterable[Callable[..., Any]]) -> str:
    """Returns a digest of the files, or notebook cells, that define these functions.

    Comments and layout do not count. Nor do the modules that those files import.
    """
    texts = []
    for definition in map(_definition_of, functions):
        with suppress(*_NO_SOURCE), safe_parsing():
            texts.append("".join(inspect.findsource(definition)[0]))
    return _digest(map(_without_comments, dict.fromkeys(texts)))


def function_digest(function: Callable[..., Any]) -> str:
    """Returns a digest of one function's own code, which is the same in whatever file it is."""
    definition = _definition_of(function)
    code = _without_comments(_source_of(definition), keeps_docstrings=False)
    return _digest([code or definition.__qualname__])


def strings_in(functions: Iterable[Callable[..., Any]]) -> set[str]:
    """Returns the words that functions spell out in quotes, such as the names of their roles.

    It follows the helpers and constants that they name, within the folder of their file.
    """
    strings: set[str] = set()
    visited: dict[int, Any] = {}

    def visit(value: Any, folder: Path | None) -> None:
        if id(value) in visited:
            return
        visited[id(value)] = value
        if isinstance(value, str):
            strings.add(value)
        elif isinstance(value, dict | list | tuple | set | frozenset):
            for item in [*value, *(value.values() if isinstance(value, dict) else ())]:
                visit(item, folder)
        elif callable(value):
            visit(getattr(value, "keywords", None), folder)
            definition = _definition_of(value)
            own_folder = _folder_of(definition)
            if own_folder is None or not own_folder.is_relative_to(folder or own_folder):
                return
            source, variables = _source_of(definition), _variables_of(definition)
            strings.update(re.findall(r"""(?<=["'])[\w -]+(?=["'{%])""", source))
            for name in variables.keys() & re.findall(r"\w+", source):
                visit(variables[name], folder or own_folder)

    for function in functions:
        visit(function, None)
    return strings


def misspelt(role: str, called: Collection[str], strings: Collection[str] = ()) -> str | None:
    """Returns the one of the `called` roles that `role` was probably meant to be, if any.

    One that differs only in a number is another role. So is one that differs after a start such
    as `solver_`, if that is among the `strings` from which the team builds names.
    """
    starts = tuple(s for s in strings if s.endswith(("_", "-", " ")) and role.startswith(s))
    stem = re.sub(r"\d", "", role)
    others = {
        name.casefold(): name
        for name in called
        if re.sub(r"\d", "", name) != stem and not name.startswith(starts)
    }
    near = difflib.get_close_matches(role.casefold(), others, n=1, cutoff=0.8)
    return others[near[0]] if near else None


def _definition_of(function: Any) -> Any:
    """Returns the function or the class whose source says what a callable does."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _definition_of(function.func)
    return function if inspect.isroutine(function) or inspect.isclass(function) else type(function)


def _source_of(definition: Any) -> str:
    with suppress(*_NO_SOURCE), safe_parsing():
        return inspect.getsource(definition)
    return ""


def _folder_of(definition: Any) -> Path | None:
    with suppress(*_NO_SOURCE):
        return Path(inspect.getfile(definition)).parent
    return None


def _variables_of(definition: Any) -> dict[str, Any]:
    """Returns the global and enclosing variables that a function or a class can see."""
    if inspect.isclass(definition):
        return getattr(inspect.getmodule(definition), "__dict__", {})
    variables = getattr(definition, "__globals__", {})
    with suppress(TypeError, ValueError):  # An enclosing variable may have no value yet.
        return variables | dict(inspect.getclosurevars(definition).nonlocals)
    return variables


class _WithoutDocstrings(ast.NodeTransformer):
    """Removes each statement that is only a constant."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node


def _without_comments(source: str, keeps_docstrings: bool = True) -> str:
    # The line of a lambda need not be a whole statement.
    with suppress(SyntaxError), safe_parsing():
        tree = ast.parse(source)
        return ast.unparse(tree if keeps_docstrings else _WithoutDocstrings().visit(tree))
    return source.strip()


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(texts)).encode()).hexdigest()[:16]
