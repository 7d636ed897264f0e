"""Speaks OpenAI's chat completions."""

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxagents.rollout.asking import Options
from jaxagents.rollout.gateway.request import (
    Answer,
    ChatRequest,
    objects,
    parameters_of,
    refuse_hosted_tool,
    server_sent_event,
    typed,
)
from jaxagents.text.chat import PromptOverflow
from jaxagents.types.errors import BadParameter

MOST_CHOICES = 128
_HONOURED = (
    *("model", "messages", "stream", "stream_options", "n", "stop", "temperature", "top_p"),
    *("max_tokens", "max_completion_tokens", "tools", "tool_choice", "parallel_tool_calls"),
    *("response_format", "top_k", "seed", "logprobs", "top_logprobs"),
    *("chat_template_kwargs", "reasoning_effort"),
)
HINTS = (
    *("user", "metadata", "safety_identifier", "service_tier", "store", "prediction", "verbosity"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
"""These parameters label a request or advise a provider, and have nothing to change here."""
_NEUTRAL: dict[str, Any] = {
    **{"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0},
    **{"logit_bias": {}, "modalities": ["text"]},
}


def read_request(body: Any) -> ChatRequest:
    """Returns the request in a JSON body. A parameter that is not honoured is a `BadParameter`."""
    params = parameters_of(body, (*_HONOURED, *HINTS), _NEUTRAL)
    model, n = params.get("model"), typed(params, "n", 1)
    if not (isinstance(model, str) and model.isprintable() and 0 < len(model) <= 100):
        raise BadParameter("model", "must be the name of a role")
    if not (messages := objects(params.get("messages"), "messages")):
        raise BadParameter("messages", "is empty")
    if not 1 <= n <= MOST_CHOICES:
        raise BadParameter("n", f"must be from 1 to {MOST_CHOICES}")
    template_args = typed(params, "chat_template_kwargs", {})
    if effort := typed(params, "reasoning_effort", ""):
        # Each family's template reads one of these two, or neither.
        thinks = effort != "none"
        template_args = {"reasoning_effort": effort, "enable_thinking": thinks} | template_args
    stop = params.get("stop", [])
    options = Options(
        stop=tuple(stop) if isinstance(stop, list) else (stop,),
        max_tokens=params.get("max_completion_tokens", params.get("max_tokens")),
        schema=_schema(params.get("response_format", {"type": "text"})),
        parallel_tool_calls=typed(params, "parallel_tool_calls", True),
        temperature=params.get("temperature"),
        top_p=params.get("top_p"),
        top_k=max(typed(params, "top_k", 0), 0) if "top_k" in params else None,  # vLLM's off is -1.
        tools=list(map(_tool, objects(params.get("tools", []), "tools"))),
        tool_choice=params.get("tool_choice"),
        template_args=template_args,
    )
    return ChatRequest(
        model,
        messages,
        options,
        n,
        stream=typed(params, "stream", False),
        streams_usage=bool(typed(params, "stream_options", {}).get("include_usage")),
        wants_tokens=typed(params, "logprobs", False),
        seed=typed(params, "seed", 0) if "seed" in params else None,
    )


def _tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a tool with only what a model should read of it, in one order."""
    if tool.get("type") != "function":
        raise refuse_hosted_tool(tool)
    function = typed(tool, "function", {})
    fields = ("name", "description", "parameters")
    shown = {key: function[key] for key in fields if function.get(key) is not None}
    return {"type": "function", "function": shown}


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


def response(request: ChatRequest, answer: Answer) -> dict[str, Any]:
    """Returns the JSON body of the response to a request."""
    counts = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [_choice(request, answer, index) for index in range(len(answer.replies))],
        "usage": counts | {"total_tokens": sum(counts.values())},
    }


def _choice(request: ChatRequest, answer: Answer, index: int) -> dict[str, Any]:
    reply, reason = answer.replies[index], "stop"
    message: dict[str, Any] = {"role": "assistant", "content": reply.text}
    if calls := request.shown_calls(reply):
        message |= {"content": reply.text or None, "tool_calls": list(calls)}
        reason = "tool_calls"
    if reply.thinking:
        message["reasoning_content"] = reply.thinking
    return {
        "index": index,
        "message": message,
        "logprobs": {"content": answer.log_probs(index)} if request.wants_tokens else None,
        "finish_reason": "length" if reply.cut else reason,
    }


def events(request: ChatRequest, finished: Mapping[str, Any]) -> Iterator[str]:
    """Yields a finished body from `response` as the server-sent events of a stream."""
    head = {key: finished[key] for key in ("id", "created", "model")}

    def event(*choices: dict[str, Any], **more: Any) -> str:
        chunk = {"object": "chat.completion.chunk", "choices": choices, **more}
        return server_sent_event(head | chunk)

    for choice in finished["choices"]:
        delta, index = dict(choice["message"]), choice["index"]
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": n, **c} for n, c in enumerate(delta["tool_calls"])]
        log_probs = choice["logprobs"]
        yield event({"index": index, "delta": delta, "logprobs": log_probs, "finish_reason": None})
        yield event({"index": index, "delta": {}, "finish_reason": choice["finish_reason"]})
    if request.streams_usage:
        yield event(usage=finished["usage"])
    yield "data: [DONE]\n\n"


def model_list(names: Sequence[str]) -> dict[str, Any]:
    """Returns the JSON body of the response to `GET /v1/models`."""
    models = [{"id": n, "object": "model", "created": 0, "owned_by": "jaxagents"} for n in names]
    return {"object": "list", "data": models}


def error_body(status: int, message: str, error: Exception) -> dict[str, Any]:
    """Returns the JSON body of an error, in the form that OpenAI's clients read."""
    code = "invalid_api_key" if status == 401 else None
    if isinstance(error, PromptOverflow):
        # Clients such as litellm know a full context by these words, and not by its code.
        message = f"This model's maximum context length is {error.limit} tokens. {message}"
        code = "context_length_exceeded"
    kind = "server_error" if status >= 500 else "invalid_request_error"
    name = getattr(error, "name", None)
    return {"error": {"message": message, "type": kind, "param": name, "code": code}}
