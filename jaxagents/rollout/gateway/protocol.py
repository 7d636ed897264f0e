"""Reads the requests of OpenAI's chat completions, and writes their responses and errors."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxagents.rollout.asking import Options
from jaxagents.types.errors import BadParameter
from jaxagents.types.tree import Reply

MOST_CHOICES = 128
_HONOURED = (
    *("model", "messages", "stream", "stream_options", "n", "stop", "temperature", "top_p"),
    *("max_tokens", "max_completion_tokens", "tools", "tool_choice", "parallel_tool_calls"),
    "response_format",
)
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")
"""These parameters only label a request, so they are accepted and ignored."""
_NEUTRAL: dict[str, Any] = {
    **{"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "logprobs": False},
    **{"top_logprobs": 0, "store": False, "modalities": ["text"], "service_tier": "auto"},
}
"""These parameters are not supported, but are accepted with the value that asks for nothing."""


class ChatRequest(NamedTuple):
    """Holds a client's request. `model` names a role, and `n` is how many replies it wants."""

    model: str
    messages: list[dict[str, Any]]
    options: Options
    n: int
    stream: bool
    streams_usage: bool


class Answer(NamedTuple):
    """Holds the replies to one request, and the token counts for its `usage`."""

    replies: Sequence[Reply]
    prompt_tokens: int
    completion_tokens: int


def read_request(body: Any) -> ChatRequest:
    """Returns the request in a JSON body. A parameter that is not honoured is a `BadParameter`."""
    if not isinstance(body, dict):
        raise BadParameter("body", "must be a JSON object")
    params = {key: value for key, value in body.items() if value is not None}
    for key in sorted(params.keys() - {*_HONOURED, *_LABELS}):
        if key not in _NEUTRAL or params[key] != _NEUTRAL[key]:
            raise BadParameter(key[:60], "is not supported")
    model, messages, n = params.get("model"), params.get("messages"), params.get("n", 1)
    if not (isinstance(model, str) and model.isprintable() and 0 < len(model) <= 100):
        raise BadParameter("model", "must be the name of a role")
    if not (messages and isinstance(messages, list) and all(isinstance(m, dict) for m in messages)):
        raise BadParameter("messages", "must be a list of messages")
    if type(n) is not int or not 1 <= n <= MOST_CHOICES:
        raise BadParameter("n", f"must be from 1 to {MOST_CHOICES}")
    for key, kind in (("stream", bool), ("parallel_tool_calls", bool), ("stream_options", dict)):
        if not isinstance(params.get(key, kind()), kind):
            raise BadParameter(key, "has the wrong type")
    stop = params.get("stop", [])
    options = Options(
        stop=tuple(stop) if isinstance(stop, list) else (stop,),
        max_tokens=params.get("max_completion_tokens", params.get("max_tokens")),
        schema=_schema(params.get("response_format", {"type": "text"})),
        parallel_tool_calls=params.get("parallel_tool_calls", True),
        temperature=params.get("temperature"),
        top_p=params.get("top_p"),
        tools=params.get("tools"),
        tool_choice=params.get("tool_choice"),
    )
    usage = bool(params.get("stream_options", {}).get("include_usage"))
    return ChatRequest(model, messages, options, n, params.get("stream", False), usage)


def _schema(form: Any) -> dict[str, Any] | None:
    """Returns the JSON schema that a `response_format` asks for, or None for plain text."""
    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise BadParameter("response_format", "must be text, json_object, or json_schema with a schema")


def completion(request: ChatRequest, answer: Answer) -> dict[str, Any]:
    """Returns the JSON body of the response to a request."""
    counts = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [
            {"index": index, "logprobs": None, **_choice(reply, request.options)}
            for index, reply in enumerate(answer.replies)
        ],
        "usage": counts | {"total_tokens": sum(counts.values())},
    }


def shown_calls(reply: Reply, options: Options) -> Sequence[Mapping[str, Any]]:
    """Returns the tool calls that the client gets: all, or the first if it wants one at a time."""
    return reply.calls if options.parallel_tool_calls else reply.calls[:1]


def _choice(reply: Reply, options: Options) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.text}
    reason = "stop"
    if calls := shown_calls(reply, options):
        message |= {"content": reply.text or None, "tool_calls": list(calls)}
        reason = "tool_calls"
    if reply.thinking:
        message["reasoning_content"] = reply.thinking
    return {"message": message, "finish_reason": "length" if reply.cut else reason}


def events(request: ChatRequest, finished: Mapping[str, Any]) -> Iterator[str]:
    """Yields a finished body from `completion` as the server-sent events of a stream."""
    head = {key: finished[key] for key in ("id", "created", "model")}

    def event(choices: list[dict[str, Any]], **more: Any) -> str:
        chunk = head | {"object": "chat.completion.chunk", "choices": choices, **more}
        return f"data: {json.dumps(chunk)}\n\n"

    for choice in finished["choices"]:
        delta, index = dict(choice["message"]), choice["index"]
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": n, **c} for n, c in enumerate(delta["tool_calls"])]
        yield event([{"index": index, "delta": delta, "finish_reason": None}])
        yield event([{"index": index, "delta": {}, "finish_reason": choice["finish_reason"]}])
    if request.streams_usage:
        yield event([], usage=finished["usage"])
    yield "data: [DONE]\n\n"


def model_list(names: Sequence[str]) -> dict[str, Any]:
    """Returns the JSON body of the response to `GET /v1/models`."""
    models = [{"id": n, "object": "model", "created": 0, "owned_by": "jaxagents"} for n in names]
    return {"object": "list", "data": models}


def error_body(status: int, message: str, param: str | None, code: str | None) -> dict[str, Any]:
    """Returns the JSON body of an error, in the form that OpenAI's clients read."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
