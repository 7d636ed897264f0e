"""Defines the tools that a config can name. Their docstrings are what a model is told."""

from collections.abc import Callable
from typing import Any

from jaxagents.text.fences import unfenced
from jaxagents.tools import sandbox
from jaxagents.tools.function_calling import checked_by
from jaxagents.tools.pages import read_page
from jaxagents.tools.web_search import web_search, wikipedia
from jaxagents.types.errors import ActionError
from jaxagents.types.tree import Passage, Reply


async def think(team: Any, question: str, *, role: str = "thinker") -> Reply:
    """Answers from a language model's own knowledge."""
    return await team.ask(role, question)


async def search(team: Any, query: str, *, hits: int = 3) -> list[Passage]:
    """Finds facts in a library of articles."""
    return await team.search(query, hits)


@checked_by(lambda **options: sandbox.require_isolation())
def python(code: str, *, seconds: float = 10.0, megabytes: int = 1024) -> str:
    """Runs a Python program to calculate, and returns what it prints."""
    ran = sandbox.run_python(unfenced(code), sandbox.Limits(seconds, megabytes))
    if ran.failure:
        raise ActionError(ran.failure)
    return ran.output.strip() or "It printed nothing."


SHIPPED: dict[str, Callable[..., Any]] = {
    tool.__name__: tool for tool in (think, search, python, wikipedia, web_search, read_page)
}
