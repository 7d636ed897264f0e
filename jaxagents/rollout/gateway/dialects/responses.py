"""Speaks OpenAI's Responses API."""

import time
import uuid
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from itertools import count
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
from jaxagents.types.errors import BadParameter

Item = dict[str, Any]

_AS_IN_CHAT = (
    *("model", "stream", "temperature", "top_p", "top_k", "parallel_tool_calls", "seed", "stop"),
    "chat_template_kwargs",
)
_TRANSLATED = (
    *("input", "instructions", "previous_response_id", "max_output_tokens", "tools", "tool_choice"),
    *("text", "reasoning", "include", "top_logprobs"),
)
_HINTS = (*chat.HINTS, "stream_options", "max_tool_calls")  # The last is for hosted tools.
_NEUTRAL = {
    "truncation": "disabled",
    "background": False,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
_OUR_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}
_MOST_STORED = 4096


class Store:
    """Remembers the latest responses of one API key, for requests that name them by their ids."""

    def __init__(self) -> None:
        self._items: OrderedDict[str, list[Item]] = OrderedDict()

    def add(self, body: Mapping[str, Any], finished: Mapping[str, Any]) -> None:
        """Remembers a response, with all that led to it, unless its request said not to."""
        if body.get("store") is not False:
            self._items[finished["id"]] = [*self.conversation(body), *finished["output"]]
            self._items |= {item["id"]: [item] for item in finished["output"]}
        while len(self._items) > _MOST_STORED:
            self._items.popitem(last=False)

    def conversation(self, body: Mapping[str, Any]) -> list[Item]:
        """Returns a request's items, after those of the response that it continues."""
        items, given = [], body.get("input") or []
        if previous := body.get("previous_response_id"):
            items += self._named(previous, "previous_response_id")
        if isinstance(given, str):
            return [*items, {"role": "user", "content": given}]
        for item in objects(given, "input"):
            is_reference = item.get("type") == "item_reference"
            items += self._named(item.get("id"), "input") if is_reference else [item]
        return items

    def _named(self, name: Any, parameter: str) -> list[Item]:
        if not (isinstance(name, str) and name in self._items):
            raise BadParameter(parameter, f"names {str(name)[:60]!r}, which was not found")
        return self._items[name]


def read_request(body: Any, store: Store) -> ChatRequest:
    """Returns the request in a JSON body. A parameter that is not honoured is a `BadParameter`."""
    params = parameters_of(body, (*_AS_IN_CHAT, *_TRANSLATED, *_HINTS), _NEUTRAL)
    messages = _messages(store.conversation(params))
    if instructions := typed(params, "instructions", ""):
        messages.insert(0, {"role": "system", "content": instructions})
    choice, form = params.get("tool_choice"), typed(params, "text", {}).get("format")
    if isinstance(choice, dict) and choice.get("type") == "function":
        choice = {"type": "function", "function": {"name": choice.get("name")}}
    if isinstance(form, dict) and form.get("type") == "json_schema":
        form = {"type": "json_schema", "json_schema": form}
    translated = {
        "messages": messages,
        "max_tokens": params.get("max_output_tokens"),
        "tools": list(map(_tool, objects(params.get("tools", []), "tools"))),
        "tool_choice": choice,
        "response_format": form,
        "reasoning_effort": typed(params, "reasoning", {}).get("effort"),
        "logprobs": "message.output_text.logprobs" in typed(params, "include", []),
    }
    return chat.read_request({key: params.get(key) for key in _AS_IN_CHAT} | translated)


def _tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    if tool.get("type") != "function":
        raise refuse_hosted_tool(tool)
    return {"type": "function", "function": dict(tool)}


def _messages(items: list[Item]) -> list[dict[str, Any]]:
    """Returns items as chat messages. A thought, a text and calls in a row make one reply."""
    messages: list[dict[str, Any]] = []

    def reply(*unless_it_has: str) -> dict[str, Any]:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, unless_it_has)):
            messages.append({"role": "assistant", "content": None})
        return messages[-1]

    for item in items:
        match {"type": "message", **{k: v for k, v in item.items() if v is not None}}:
            case {"type": "message", "role": "assistant", "content": content}:
                reply("content", "tool_calls")["content"] = _content(content)
            case {"type": "message", "role": role, "content": content}:
                messages.append({"role": role, "content": _content(content)})
            case {"type": "reasoning"}:
                parts = objects(item.get("content") or item.get("summary") or [], "input")
                thought = "\n".join(str(part.get("text", "")) for part in parts)
                reply("content", "tool_calls", "reasoning_content")["reasoning_content"] = thought
            case {"type": "function_call", "call_id": call_id, "name": name}:
                function = {"name": name, "arguments": item.get("arguments")}
                call = {"id": call_id, "type": "function", "function": function}
                reply().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                result = {"role": "tool", "tool_call_id": call_id, "content": _content(output)}
                messages.append(result)
            case {"type": kind}:
                raise BadParameter("input", f"has an item of type {kind!r:.60} that cannot be read")
    return messages


def _content(content: Any) -> Any:
    """Returns content with its text parts as chat has them. Any other part is refused later."""
    if isinstance(content, str):
        return content
    return [
        part | {"type": "text"} if part.get("type") in ("input_text", "output_text") else part
        for part in objects(content, "input")
    ]


def response(request: ChatRequest, answer: Answer) -> dict[str, Any]:
    """Returns the JSON body of the response to a request."""
    (reply,) = answer.replies
    options, calls = request.options, request.shown_calls(reply)
    status, output = "incomplete" if reply.cut else "completed", []

    def add(prefix: str, kind: str, **fields: Any) -> None:
        item_id = f"{prefix}_{uuid.uuid4().hex}"
        output.append({"id": item_id, "type": kind, "status": status, **fields})

    if reply.thinking:
        thought = {"type": "reasoning_text", "text": reply.thinking}
        add("rs", "reasoning", summary=[], content=[thought])
    if reply.text or not calls:
        text = {"text": reply.text, "annotations": [], "logprobs": answer.log_probs(0)}
        add("msg", "message", role="assistant", content=[{"type": "output_text", **text}])
    for call in calls:
        add("fc", "function_call", call_id=call["id"], **call["function"])
    choice = options.tool_choice or "auto"
    if isinstance(choice, dict):
        choice = {"type": "function", **choice["function"]}
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if reply.cut else None,
        "output": output,
        "parallel_tool_calls": options.parallel_tool_calls,
        "tool_choice": choice,
        "tools": [{"type": "function", **tool["function"]} for tool in options.tools or ()],
        "usage": {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.spoken[0]},
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        },
    }


def events(request: ChatRequest, finished: Mapping[str, Any]) -> Iterator[str]:
    """Yields a finished body from `response` as the server-sent events of a stream."""
    numbers = count()

    def event(kind: str, **fields: Any) -> str:
        head = {"type": f"response.{kind}", "sequence_number": next(numbers)}
        return server_sent_event(head | fields)

    under_way = {"status": "in_progress"}
    unknown = dict.fromkeys(("usage", "incomplete_details"))
    begun: dict[str, Any] = {**finished, **under_way, **unknown, "output": []}
    yield event("created", response=begun)
    yield event("in_progress", response=begun)
    for index, item in enumerate(finished["output"]):
        place = {"item_id": item["id"], "output_index": index}
        empty: dict[str, Any] = {"arguments": ""} if "arguments" in item else {"content": []}
        yield event("output_item.added", output_index=index, item=item | under_way | empty)
        if "arguments" in item:
            whole = {"name": item["name"], "arguments": item["arguments"]}
            yield event("function_call_arguments.delta", **place, delta=item["arguments"])
            yield event("function_call_arguments.done", **place, **whole)
        for part in item.get("content", ()):
            place["content_index"] = 0
            extra = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            yield event("content_part.added", **place, part=part | {"text": ""})
            yield event(f"{part['type']}.delta", **place, **extra, delta=part["text"])
            yield event(f"{part['type']}.done", **place, **extra, text=part["text"])
            yield event("content_part.done", **place, part=part)
        yield event("output_item.done", output_index=index, item=item)
    yield event(finished["status"], response=finished)


def error_body(status: int, message: str, error: Exception) -> dict[str, Any]:
    """Returns the JSON body of an error, with a parameter under the name that it has here."""
    fields = chat.error_body(status, message, error)["error"]
    if name := _OUR_NAMES.get(fields["param"]):
        fields |= {"param": name, "message": message.replace(fields["param"], name, 1)}
    if fields["param"] == "previous_response_id":
        fields["code"] = "previous_response_not_found"
    return {"error": fields}
