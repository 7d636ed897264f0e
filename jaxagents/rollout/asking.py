"""From what a team asks for to the request that an engine gets."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Options:
    """Those of `Team.ask`, and two that only a chat request has."""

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
    parallel_tool_calls: bool = True


def request_for(
    config: RolloutConfig, renderer: Renderer, name: str, parts: Sequence[Any], options: Options
) -> Request:
    role, vocabulary, stop = config.role(name), config.vocabulary(name), options.stop
    _check(options)
    if options.temperature == 0 and role.trained and config.training:
        raise BadParameter("temperature", f"must be above zero, as {name!r} is being trained")
    tools, schema = _checked_tools(options.tools), _checked_schema(options.schema)
    offered, required = _chosen(tools, options.tool_choice)
    prompt = config.prompt(
        name, parts, options.prefix, renderer, tools, answers_at_once=options.choices is not None
    )
    template = prompt.framing.template
    budget, choices, grammar = (
        int(min(options.max_tokens or role.max_tokens, role.max_tokens)),
        None,
        None,
    )
    if options.choices is not None:
        choices = vocabulary.choices(list(map(str, options.choices)), options.pick)
    if choices and role.weights != ENDPOINT:
        needed = sum(sorted(map(len, choices.options))[-options.pick :]) + options.pick
        if needed > budget:
            raise ActionError(f"The choices of {name!r} need a max_tokens of {needed} or more.")
        budget = needed
    thinks = prompt.thought is Thought.OPEN and not choices
    if (required or schema is not None) and role.weights != ENDPOINT:
        if stop or (options.prefix and not thinks):
            raise BadParameter(
                "stop" if stop else "prefix", "cannot go with a schema or a required call"
            )
        grammar = grammar_of(template, None if required else schema, offered, prompt.thought)
    ends = stop
    if offered and not (grammar or options.parallel_tool_calls) and template.calls.form.close:
        ends = (*stop, template.calls.form.close)
    return Request(
        prompt.ids,
        budget,
        temperature=role.temperature if options.temperature is None else options.temperature,
        top_p=options.top_p or role.top_p,
        top_k=role.top_k,
        weights=role.weights,
        ignore_eos=role.ignore_eos and not grammar,
        choices=choices,
        grammar=grammar,
        stop_at=partial(stop_length, template, stop=ends, thinks=thinks) if ends else None,
        role=name,
        messages=partial(config.chat(name).as_text, prompt),
        prefix=options.prefix,
        stop=stop,
        thinks=thinks,
        trimmed=prompt.trimmed,
        tools=[tool for tool in tools if tool["function"]["name"] in offered],
        must_call=required,
        schema=schema,
    )


def _check(options: Options) -> None:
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
    """A copy, as plain JSON."""
    try:
        checked = json.loads(json.dumps(list(tools or ())))
        functions = [tool["function"] for tool in checked if tool["type"] == "function"]
        names = {one["name"] for one in functions if one["name"].strip()}
        if len(names) == len(checked) and all(
            isinstance(one.get("parameters") or {}, dict) for one in functions
        ):
            return checked
    except (TypeError, KeyError, AttributeError, ValueError):
        pass
    raise BadParameter(
        "tools",
        'takes a list of {"type": "function", "function": {"name": ..., "parameters": ...}}, '
        "with each name once",
    )


def _checked_schema(schema: Any) -> dict[str, Any] | None:
    if hasattr(schema, "model_json_schema"):
        return schema.model_json_schema()
    if schema is None or isinstance(schema, dict):
        return schema
    raise BadParameter("schema", "is a JSON schema or a pydantic model")


def _chosen(tools: Sequence[Mapping[str, Any]], choice: Any) -> tuple[dict[str, Any], bool]:
    """The tools that may be called, each with its arguments' schema, and whether one must be."""
    none: dict[str, Any] = {"properties": {}}
    offered = {
        one["name"]: {"type": "object", **(one.get("parameters") or none)}
        for one in (tool["function"] for tool in tools)
    }
    if choice in (None, "auto", "none"):
        return {} if choice == "none" else offered, False
    if choice == "required" and offered:
        return offered, True
    for name, schema in offered.items():
        if choice in (name, {"type": "function", "function": {"name": name}}):
            return {name: schema}, True
    raise BadParameter("tool_choice", "must be auto, none, required or one of the tools")
