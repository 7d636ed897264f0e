"""Checks what a team asks of a role, and turns it into the request that an engine gets."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

from jaxagents.config.roles import ENDPOINT
from jaxagents.rollout.config import RolloutConfig
from jaxagents.text.grammar import grammar_of
from jaxagents.text.rendering import Renderer
from jaxagents.text.replies import stop_length
from jaxagents.text.thoughts import Thought
from jaxagents.types.engine import Request
from jaxagents.types.errors import ActionError, BadParameter

_SET_BY_US = ("chat_template", "messages", "tools", "documents", "add_generation_prompt")


@dataclass(frozen=True)
class Options:
    """Holds the options of one call, which `Team.ask` explains.

    Only a request through the gateway can set `top_p` and those after it.
    """

    stop: tuple[str, ...] = ()
    prefix: str = ""
    choices: Sequence[str] | None = None
    pick: int = 1
    max_tokens: int | None = None
    temperature: float | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: Any = None
    schema: Any = None
    top_p: float | None = None
    top_k: int | None = None
    parallel_tool_calls: bool = True
    template_args: Mapping[str, Any] | None = None


def request_for(
    config: RolloutConfig, renderer: Renderer, name: str, parts: Sequence[Any], options: Options
) -> Request:
    """Returns the request for the role `name` to reply to the prompt `parts`.

    Raises:
        BadParameter: An option is not valid, or cannot go with another.
        ActionError: The prompt or the choices do not fit the role's limits.
    """
    role = config.role(name)
    _check(options)
    if role.trained and config.training:
        reason = f"as {name!r} is being trained, and its replies must differ to be compared"
        if options.temperature == 0:
            raise BadParameter("temperature", f"must be above zero, {reason}")
        if options.top_k == 1:
            raise BadParameter("top_k", f"cannot be 1, {reason}")
    for key in options.template_args or ():
        if key in _SET_BY_US or key in config.vocabulary(name).special_tokens:
            raise BadParameter("chat_template_kwargs", f"cannot set {key}")
    tools = _checked_tools(options.tools)
    schema = _checked_schema(options.schema)
    offered, must_call = _offered_tools(tools, options.tool_choice)
    prompt = config.prompt(
        name,
        parts,
        options.prefix,
        renderer,
        tools,
        answers_at_once=options.choices is not None,
        template_args=renderer.escaped(options.template_args or {}),
    )
    template = prompt.framing.template
    max_tokens = int(min(options.max_tokens or role.max_tokens, role.max_tokens))
    choices = None
    if options.choices is not None:
        choices = config.vocabulary(name).choices(list(map(str, options.choices)), options.pick)
    if choices and role.weights != ENDPOINT:
        # The longest reply picks the longest options, with one more token after each.
        needed = sum(sorted(map(len, choices.options))[-options.pick :]) + options.pick
        if needed > max_tokens:
            raise ActionError(f"The choices of {name!r} need a max_tokens of {needed} or more.")
        max_tokens = needed
    thinks = prompt.thought is Thought.OPEN and not choices
    grammar = None
    if (must_call or schema is not None) and role.weights != ENDPOINT:
        if options.prefix and not thinks:
            raise BadParameter("prefix", "cannot go with a schema or a required call")
        options = replace(options, stop=())  # The form ends the reply, and a stop would break it.
        grammar = grammar_of(template, None if must_call else schema, offered, prompt.thought)
    stop = options.stop
    if offered and not (grammar or options.parallel_tool_calls) and template.calls.form.close:
        stop += (template.calls.form.close,)  # The reply ends with its first tool call.
    return Request(
        prompt.ids,
        max_tokens,
        temperature=role.temperature if options.temperature is None else options.temperature,
        top_p=options.top_p or role.top_p,
        top_k=role.top_k if options.top_k is None else options.top_k,
        weights=role.weights,
        ignore_eos=role.ignore_eos and not grammar,
        choices=choices,
        grammar=grammar,
        stop_at=partial(stop_length, template, stop=stop, thinks=thinks) if stop else None,
        role=name,
        messages=partial(config.chat(name).as_text, prompt),
        prefix=options.prefix,
        stop=options.stop,
        thinks=thinks,
        trimmed=prompt.trimmed,
        tools=[tool for tool in tools if tool["function"]["name"] in offered],
        must_call=must_call,
        schema=schema,
    )


def _check(options: Options) -> None:
    """Raises `BadParameter` for an option that no role could take."""

    def is_number(value: Any) -> bool:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)

    temperature, top_p, limit = options.temperature, options.top_p, options.max_tokens
    if not all(isinstance(mark, str) and mark for mark in options.stop):
        raise BadParameter("stop", "takes strings that are not empty")
    if isinstance(options.choices, str):
        raise BadParameter("choices", "is a list of strings")
    if options.choices is not None and (options.tools or options.schema is not None):
        raise BadParameter("choices", "cannot go with tools or a schema")
    if temperature is not None and not (
        is_number(temperature) and (temperature == 0 or temperature >= 1e-3)
    ):
        raise BadParameter("temperature", "must be 0, or a number from 0.001 up")
    if top_p is not None and not (is_number(top_p) and 0 < top_p <= 1):
        raise BadParameter("top_p", "must be above 0 and at most 1")
    if limit is not None and not (is_number(limit) and limit >= 1 and limit == int(limit)):
        raise BadParameter("max_tokens", "must be a whole number above zero")


def _checked_tools(tools: Any) -> list[dict[str, Any]]:
    """Returns a copy of the tools as plain JSON, if they are a list in OpenAI's form."""
    with suppress(TypeError, KeyError, AttributeError, ValueError):
        checked = json.loads(json.dumps(list(tools or ())))
        functions = [tool["function"] for tool in checked if tool["type"] == "function"]
        names = {function["name"] for function in functions if function["name"].strip()}
        schemas = [function.get("parameters") or {} for function in functions]
        if len(names) == len(checked) and all(isinstance(schema, dict) for schema in schemas):
            return checked
    raise BadParameter(
        "tools",
        'takes a list of {"type": "function", "function": {"name": ..., "parameters": ...}}, '
        "with each name once",
    )


def _checked_schema(schema: Any) -> dict[str, Any] | None:
    """Returns a JSON schema as it is, or that of a pydantic model."""
    if hasattr(schema, "model_json_schema"):
        return schema.model_json_schema()
    if schema is None or isinstance(schema, dict):
        return schema
    raise BadParameter("schema", "is a JSON schema or a pydantic model")


def _offered_tools(tools: Sequence[Mapping[str, Any]], choice: Any) -> tuple[dict[str, Any], bool]:
    """Returns the schema of each tool that `tool_choice` allows, and whether one must be called."""
    offered = {}
    for tool in tools:
        parameters = tool["function"].get("parameters") or {"properties": {}}
        offered[tool["function"]["name"]] = {"type": "object", **parameters}
    if choice == "none":
        return {}, False
    if choice in (None, "auto"):
        return offered, False
    if choice == "required" and offered:
        return offered, True
    for name, schema in offered.items():
        if choice in (name, {"type": "function", "function": {"name": name}}):
            return {name: schema}, True
    raise BadParameter("tool_choice", "must be auto, none, required or one of the tools")
