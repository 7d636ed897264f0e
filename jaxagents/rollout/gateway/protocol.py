"""The bodies of OpenAI's chat completions."""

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
"""These ask for nothing."""
_NEUTRAL: dict[str, Any] = {
    **{"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "logprobs": False},
    **{"top_logprobs": 0, "store": False, "modalities": ["text"], "service_tier": "auto"},
}


class ChatRequest(NamedTuple):
    model: str
    messages: list[dict[str, Any]]
    options: Options
    n: int
    stream: bool
    streams_usage: bool


class Answer(NamedTuple):
    replies: Sequence[Reply]
    prompt_tokens: int
    completion_tokens: int


def read_request(body: Any) -> ChatRequest:
    if not isinstance(body, dict):
        raise BadParameter("body", "must be a JSON object")
    given = {key: value for key, value in body.items() if value is not None}
    for key in sorted(given.keys() - {*_HONOURED, *_LABELS}):
        if key not in _NEUTRAL or given[key] != _NEUTRAL[key]:
            raise BadParameter(key[:60], "is not supported")
    model, messages, n = given.get("model"), given.get("messages"), given.get("n", 1)
    if not (isinstance(model, str) and model.isprintable() and 0 < len(model) <= 100):
        raise BadParameter("model", "must be the name of a role")
    if not (messages and isinstance(messages, list) and all(isinstance(m, dict) for m in messages)):
        raise BadParameter("messages", "must be a list of messages")
    if type(n) is not int or not 1 <= n <= MOST_CHOICES:
        raise BadParameter("n", f"must be from 1 to {MOST_CHOICES}")
    for key, kind in (("stream", bool), ("parallel_tool_calls", bool), ("stream_options", dict)):
        if not isinstance(given.get(key, kind()), kind):
            raise BadParameter(key, "has the wrong type")
    stop = given.get("stop", [])
    as_given: dict[str, Any] = {
        key: given.get(key) for key in ("temperature", "top_p", "tools", "tool_choice")
    }
    options = Options(
        stop=tuple(stop) if isinstance(stop, list) else (stop,),
        max_tokens=given.get("max_completion_tokens", given.get("max_tokens")),
        schema=_schema(given.get("response_format", {"type": "text"})),
        parallel_tool_calls=given.get("parallel_tool_calls", True),
        **as_given,
    )
    usage = bool(given.get("stream_options", {}).get("include_usage"))
    return ChatRequest(model, messages, options, n, given.get("stream", False), usage)


def _schema(form: Any) -> dict[str, Any] | None:
    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise BadParameter("response_format", "must be text, json_object, or json_schema with a schema")


def completion(request: ChatRequest, answer: Answer) -> dict[str, Any]:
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
    return reply.calls if options.parallel_tool_calls else reply.calls[:1]


def _choice(reply: Reply, options: Options) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.text}
    if calls := shown_calls(reply, options):
        message |= {"content": reply.text or None, "tool_calls": list(calls)}
    if reply.thinking:
        message["reasoning_content"] = reply.thinking
    reason = "length" if reply.cut else "tool_calls" if calls else "stop"
    return {"message": message, "finish_reason": reason}


def events(request: ChatRequest, whole: Mapping[str, Any]) -> Iterator[str]:
    """A finished completion, as a stream."""
    head = {key: whole[key] for key in ("id", "created", "model")}

    def event(choices: list[dict[str, Any]], **more: Any) -> str:
        chunk = head | {"object": "chat.completion.chunk", "choices": choices, **more}
        return f"data: {json.dumps(chunk)}\n\n"

    for choice in whole["choices"]:
        delta, index = dict(choice["message"]), choice["index"]
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": n, **c} for n, c in enumerate(delta["tool_calls"])]
        yield event([{"index": index, "delta": delta, "finish_reason": None}])
        yield event([{"index": index, "delta": {}, "finish_reason": choice["finish_reason"]}])
    if request.streams_usage:
        yield event([], usage=whole["usage"])
    yield "data: [DONE]\n\n"


def model_list(names: Sequence[str]) -> dict[str, Any]:
    models = [{"id": n, "object": "model", "created": 0, "owned_by": "jaxagents"} for n in names]
    return {"object": "list", "data": models}


def error_body(status: int, message: str, param: str | None, code: str | None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
