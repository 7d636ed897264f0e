"""The credentials that a team passes to its tools."""

import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

from jaxagents.rollout.tools import describe
from jaxagents.support.secrets import distinctive, remember_for_a_while, secrets_in
from jaxagents.types.tree import Episode, Task


def secret_arguments(
    function: Any, args: tuple, kwargs: Mapping[str, Any], task: Task, episode: Episode
) -> tuple[str, ...]:
    """Returns the secrets among a tool's arguments, and has the process mask them from now on.

    A value that the task or a model supplied is no secret, whatever its parameter is called.
    """
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some built-in functions do not say.
        parameters = {}  # type: ignore[assignment]
    given = {name: p.default for name, p in parameters.items() if isinstance(p.default, str)}
    given |= getattr(function, "keywords", {})
    given |= dict(zip(parameters, args, strict=False)) | dict(kwargs)
    if not (candidates := secrets_in(json.loads(describe(given)))):
        return ()
    supplied = "\0".join(_supplied_texts(task, episode)).casefold()
    secrets = sorted(secret for secret in candidates if secret.casefold() not in supplied)
    remember_for_a_while(distinctive(secrets))
    return tuple(secrets)


def _supplied_texts(task: Task, episode: Episode) -> Iterator[str]:
    yield task.question
    yield describe(task)
    for call in episode.calls:
        yield call.reply.text
        yield from (tool_call["function"]["arguments"] for tool_call in call.reply.calls)
