"""Speaks Anthropic's Messages API."""

import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxagents.rollout.gateway.dialects import chat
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
from jaxagents.text.prompts import text_of

_AS_IN_CHAT = ("model", "max_tokens", "stream", "temperature", "top_p", "top_k")
_TRANSLATED = (
    *("messages", "system", "stop_sequences", "tools", "tool_choice", "thinking"),
    *("output_config", "output_format", "chat_template_kwargs"),
)
_HINTS = ("metadata", "service_tier", "cache_control", "inference_geo", "speed")
_ERRORS = {401: "authentication_error", 404: "not_found_error"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def read_request(body: Any) -> ChatRequest:
    """Returns the request in a JSON body. A parameter that is not honoured is a `BadParameter`."""
    params = parameters_of(body, (*_AS_IN_CHAT, *_TRANSLATED, *_HINTS), {})
    turns = objects(params.get("messages"), "messages")
    messages = [message for turn in turns for message in _messages(turn)]
    prefix = ""
    if messages and messages[-1]["role"] == "assistant":  # The reply goes on from that text.
        prefix = text_of(messages.pop()["content"])
    if system := params.get("system"):
        messages.insert(0, {"role": "system", "content": system})
    choice, output = typed(params, "tool_choice", {}), typed(params, "output_config", {})
    template_args = typed(params, "chat_template_kwargs", {})
    if thinking := typed(params, "thinking", {}):
        template_args = {"enable_thinking": thinking.get("type") != "disabled"} | template_args
    form = output.get("format") or params.get("output_format")
    named = {"type": "function", "function": {"name": choice.get("name")}}
    translated = {
        "messages": messages,
        "stop": params.get("stop_sequences"),
        "tools": list(map(_tool, objects(params.get("tools", []), "tools"))),
        "tool_choice": _CHOICES.get(str(choice.get("type", "auto")), named),
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        "response_format": form and {"type": "json_schema", "json_schema": form},
        "reasoning_effort": output.get("effort"),
        "chat_template_kwargs": template_args,
        "logprobs": bool(params.get("stop_sequences")),  # The tokens show which one it stopped at.
    }
    request = chat.read_request({key: params.get(key) for key in _AS_IN_CHAT} | translated)
    return request._replace(options=replace(request.options, prefix=prefix))


def _tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    if tool.get("type") not in (None, "custom"):
        raise refuse_hosted_tool(tool)
    return {"type": "function", "function": {**tool, "parameters": tool.get("input_schema")}}


def _messages(turn: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns one turn as chat messages. Each result of a tool is a message of its own there."""
    message = {"role": turn.get("role"), "content": turn.get("content")}
    if isinstance(message["content"], str):
        return [message]
    results, calls, parts = [], [], []
    for block in objects(message["content"], "messages"):
        match block:
            case {"type": "tool_result", "tool_use_id": call_id}:
                content = block.get("content") or ""
                results.append({"role": "tool", "tool_call_id": call_id, "content": content})
            case {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                function = {"name": name, "arguments": arguments}
                calls.append({"id": call_id, "type": "function", "function": function})
            case {"type": "thinking", "thinking": thought}:
                message["reasoning_content"] = thought
            case _:
                parts.append(block)  # Any that is not text is refused later, by its type.
    message |= {"content": parts, **({"tool_calls": calls} if calls else {})}
    return results if results and not parts else [*results, message]


def response(request: ChatRequest, answer: Answer) -> dict[str, Any]:
    """Returns the JSON body of the response to a request."""
    (reply,) = answer.replies
    calls, content = request.shown_calls(reply), []
    if reply.thinking:
        content.append({"type": "thinking", "thinking": reply.thinking, "signature": "unsigned"})
    if reply.text or not calls:
        content.append({"type": "text", "text": reply.text})
    for call in calls:
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        content.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    reason, sequence = "tool_use" if calls else "end_turn", None
    if reply.cut:
        reason = "max_tokens"
    elif answer.tokens and not calls and reply.spoken[1] == len(reply.ids):
        sampled = "".join(text for text, _ in answer.tokens[0][reply.spoken[0] :])
        met = [stop for stop in request.options.stop if stop in sampled]
        reason, sequence = "stop_sequence", min(met, key=sampled.index, default=None)
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": content,
        "stop_reason": reason,
        "stop_sequence": sequence,
        "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.completion_tokens},
    }


def events(request: ChatRequest, finished: Mapping[str, Any]) -> Iterator[str]:
    """Yields a finished body from `response` as the server-sent events of a stream."""

    def event(kind: str, **fields: Any) -> str:
        return server_sent_event({"type": kind, **fields})

    ending = {key: finished[key] for key in ("stop_reason", "stop_sequence")}
    begun = {"content": [], "usage": finished["usage"] | {"output_tokens": 0}}
    yield event("message_start", message={**finished, **begun, **dict.fromkeys(ending)})
    for index, block in enumerate(finished["content"]):
        kind = block["type"]
        empty: dict[str, Any]
        if kind == "tool_use":
            empty = {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:  # The text of a `text` or a `thinking` is in the field of that name.
            empty, delta = {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
        yield event("content_block_start", index=index, content_block=block | empty)
        yield event("content_block_delta", index=index, delta=delta)
        yield event("content_block_stop", index=index)
    yield event("message_delta", delta=ending, usage=finished["usage"])
    yield event("message_stop")


def model_list(names: Sequence[str]) -> dict[str, Any]:
    """Returns the JSON body of the response to `GET /v1/models`."""
    fixed = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    models = [{"id": name, "display_name": name, **fixed} for name in names]
    return {"data": models, "has_more": False, "first_id": None, "last_id": None}


def error_body(status: int, message: str, error: Exception) -> dict[str, Any]:
    """Returns the JSON body of an error, in the form that Anthropic's clients read."""
    if isinstance(error, PromptOverflow):  # Clients know a full context by these words.
        message = f"prompt is too long: {error.length} tokens > {error.limit} maximum. {message}"
    kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    if status == 413:
        kind = "request_too_large"
    return {"type": "error", "error": {"type": kind, "message": message}}
