"""Reads sampled ids as a reply: its thought, its text, its choices and its tool calls."""

import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from jaxagents.text.prompts import is_short_id, short_id
from jaxagents.text.template import ChatTemplate
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.engine import Choices, Completion, Request
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Reply, ToolCall


def read_reply(template: ChatTemplate, request: Request, done: Completion) -> Reply:
    """Returns the reply that an engine's completion of `request` stands for."""
    if done.reply:
        return done.reply
    vocabulary, tags, ids = template.vocabulary, template.tags, tuple(done.ids)
    end = len(ids) - (ids[-1] in vocabulary.stop_ids and not done.cut)
    whole = vocabulary.decode(ids[:end])
    thought, text = tags.split(whole, request.thinks)
    start = 0
    if lead := whole.removesuffix(text):  # This is the thought, and the header of the answer.
        start = end
        if text:
            start = _length_until(vocabulary, ids[:end], lambda seen: seen.startswith(lead)) or end
        text = text.lstrip()
    reply = Reply(
        before_stop(text, request.stop).strip(),
        (thought or "").strip(),
        done.cut,
        ids=ids,
        spoken=(start, end),
        prefix=request.prefix,
        tokenizer=vocabulary.name,
    )
    if request.tools:
        return _with_tool_calls(template, reply, request)
    if not (choices := request.choices):
        return reply
    _refuse_lookalikes(vocabulary, choices)  # An endpoint picks by text, and so may have them.
    picked = choices.picked(ids)
    return replace(reply, picked=picked, text=", ".join(choices.texts[i] for i in picked))


def stop_length(
    template: ChatTemplate, ids: Sequence[int], stop: Sequence[str], thinks: bool
) -> int | None:
    """Returns how many ids it takes to complete a stop string. One in a thought does not count."""
    tags = template.tags

    def stopped(text: str) -> bool:
        rest = tags.split(text, thinks)[1]
        if rest != text and tags.close not in stop:
            text = rest.lstrip()
        return any(mark in text for mark in stop)

    return _length_until(template.vocabulary, ids, stopped)


def before_stop(text: str, stop: Sequence[str]) -> str:
    """Returns the text up to the stop string that starts first, whatever their order."""
    return text[: min((text.index(mark) for mark in stop if mark in text), default=len(text))]


def call_id(seed: int, index: int) -> str:
    """Returns an id for a reply's tool call that is the same in every replay."""
    return short_id(f"{seed} {index}")


def _length_until(
    vocabulary: Vocabulary, ids: Sequence[int], holds: Callable[[str], bool]
) -> int | None:
    if not holds(vocabulary.decode(ids)):
        return None
    return bisect_left(range(len(ids)), True, key=lambda n: holds(vocabulary.decode(ids[:n])))


def _with_tool_calls(template: ChatTemplate, reply: Reply, request: Request) -> Reply:
    functions = (tool["function"] for tool in request.tools)
    tools = {function["name"]: function.get("parameters") or {} for function in functions}
    # JSON that follows a schema may look like a call, or quote one in a string.
    may_be_json = request.schema is not None and not request.must_call
    try:
        text, parsed = template.calls.form.read(reply.text, tools)
    except ValueError as error:
        return reply if may_be_json and not reply.cut else replace(reply, malformed=str(error))
    if may_be_json and text.strip():
        return reply
    if request.must_call and not parsed:
        return replace(reply, malformed="the reply ended before it")
    calls: dict[str, ToolCall] = {}
    for index, (name, arguments, written_id) in enumerate(parsed):
        # Where the model writes the id, the result that it sees next must have the same one.
        keeps_id = template.calls.writes_ids and is_short_id(written_id) and written_id not in calls
        chosen = written_id if keeps_id else call_id(request.seed, index)
        calls[chosen] = ToolCall.of(chosen, name, arguments)
    return replace(reply, text=text.strip(), calls=tuple(calls.values()))


def _refuse_lookalikes(vocabulary: Vocabulary, choices: Choices) -> None:
    """Refuses two different choices with the same ids, as the first would always be picked."""
    first_with: dict[tuple[int, ...], str] = {}
    for ids, text in zip(choices.options, choices.texts, strict=True):
        first = first_with.setdefault(ids, text)
        if unicodedata.normalize("NFC", first) != unicodedata.normalize("NFC", text):
            raise UserError(
                f"The model cannot tell the choices {first!r} and {text!r} apart: its "
                f"tokenizer reads both as {vocabulary.decode(ids)!r}. Use words that it knows."
            )
