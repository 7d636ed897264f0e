"""Defines the request and the answer that every dialect is translated to and from."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jaxagents.rollout.asking import Options
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.errors import BadParameter
from jaxagents.types.tree import Call, Reply

_BIASES = ("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "min_p")


class ChatRequest(NamedTuple):
    """Holds a client's request.

    Attributes:
        model: The name that the client gave, which stands for a role.
        messages: The conversation, as chat completions have it.
        options: How to sample.
        n: How many replies it wants. With 0, it only wants its prompt's tokens counted.
        stream: Whether the response is a stream of events.
        streams_usage: Whether a stream of chat completions ends with the token counts.
        wants_tokens: Whether the answer must have each token's text and log-prob.
        seed: The client's seed. Only `serve` uses it, as a run's episodes must differ.
    """

    model: str
    messages: list[dict[str, Any]]
    options: Options
    n: int = 1
    stream: bool = False
    streams_usage: bool = False
    wants_tokens: bool = False
    seed: int | None = None

    def shown_calls(self, reply: Reply) -> Sequence[Mapping[str, Any]]:
        """Returns the tool calls that the client gets: all, or the first if it wants only one."""
        return reply.calls if self.options.parallel_tool_calls else reply.calls[:1]


class Answer(NamedTuple):
    """Holds the replies to one request, and the token counts for its `usage`.

    If the request `wants_tokens`, `tokens` has each reply's, as (text, log-prob) pairs.
    """

    replies: Sequence[Reply]
    prompt_tokens: int
    completion_tokens: int = 0
    tokens: Sequence[Sequence[tuple[str, float]]] = ()

    @classmethod
    def of(cls, request: ChatRequest, calls: Sequence[Call], vocabulary: Vocabulary) -> "Answer":
        """Returns the answer that these calls give. They all have one prompt."""

        def tokens_of(call: Call) -> list[tuple[str, float]]:
            pairs = zip(call.reply.ids[: call.reply.spoken[1]], call.log_probs, strict=False)
            return [(vocabulary.decode([token]), float(log_prob)) for token, log_prob in pairs]

        replies = [call.reply for call in calls]
        tokens = list(map(tokens_of, calls)) if request.wants_tokens else []
        return cls(replies, len(calls[0].prompt), sum(len(r.ids) for r in replies), tokens)

    def log_probs(self, index: int) -> list[dict[str, Any]]:
        """Returns a reply's tokens in OpenAI's form. The sampler keeps no alternatives to them."""
        return [
            {"token": text, "logprob": value, "bytes": [*text.encode()], "top_logprobs": []}
            for text, value in (self.tokens[index] if self.tokens else ())
        ]


def parameters_of(body: Any, known: Collection[str], neutral: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a body's parameters that are not null, and refuses any that is not `known`.

    One of `neutral` is also taken, if it has the value there, which asks for nothing.
    """
    if not isinstance(body, dict):
        raise BadParameter("body", "must be a JSON object")
    parameters = {key: value for key, value in body.items() if value is not None}
    for key in sorted(parameters.keys() - set(known)):
        if key in neutral and parameters[key] == neutral[key]:
            continue
        if key in _BIASES:
            reason = "as replies would come from another distribution than the one that is trained"
            raise BadParameter(key, f"is refused, {reason}")
        raise BadParameter(key[:60], "is not supported")
    return parameters


def typed(parameters: Mapping[str, Any], key: str, default: Any) -> Any:
    """Returns a parameter, which must have the type of its default."""
    value = parameters.get(key)
    if value is not None and type(value) is not type(default):
        raise BadParameter(key, "has the wrong type")
    return default if value is None else value


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    """Returns a parameter that must be a list of JSON objects."""
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise BadParameter(name, "must be a list of objects")
    return value


def refuse_hosted_tool(tool: Mapping[str, Any]) -> BadParameter:
    """Returns the error for a tool that a provider would run, and not the client."""
    kind = str(tool.get("type"))[:60]
    return BadParameter("tools", f"has one of type {kind!r}, but only functions are offered here")


def server_sent_event(event: Mapping[str, Any]) -> str:
    """Returns an event of a stream, named by its `type` if it has one."""
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
