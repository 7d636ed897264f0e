"""Thoughts and tool calls as messages in channels, as gpt-oss writes them.

One turn is a run of messages. Each has a header that names its channel: `analysis` for a thought,
`final` for the answer, and `commentary` for a call or a remark before one. A call's header also
names its recipient, before or after the channel.
"""

import re
from collections.abc import Iterator

from jaxagents.text.forms.form import (
    PROBE_KEY,
    PROBE_NAME,
    PROBE_VALUE,
    Form,
    ParsedCall,
    Tools,
    call_from_object,
    leading_json,
)
from jaxagents.text.thoughts import ThoughtTags

_CHANNEL, _MESSAGE, _CALL = "<|channel|>", "<|message|>", "<|call|>"
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_TEXT_HEADER = re.compile(
    r"\s*<\|channel\|>(analysis|commentary|final) ?(?:<\|constrain\|>)?\w*<\|message\|>"
)
_CALL_HEADER = re.compile(
    rf"(?:\A|{re.escape(_NEXT_MESSAGE)})\s*"
    r"(?:<\|channel\|>\w+\s+to=|to=functions\.|to=[^\s<]+\s*<\|channel\|>)"
)
_RECIPIENT = re.compile(r"to=(?:functions\.)?(.*?)\s*(?:<\||\Z)", re.S)


class _Channels(ThoughtTags):
    """Reads a turn in which all messages before the answer or the call make up the thought."""

    def split(self, text: str, opened: bool = False) -> tuple[str | None, str]:
        """Returns the thought, or None, and what follows it and the answer's header."""
        if opened and not text.startswith(self.open):
            text = self.open + text
        thoughts = []
        while header := _TEXT_HEADER.match(text):
            text = text[header.end() :]
            message, _, later = text.partition(self.close)
            if header[1] == "final" or (header[1] != "analysis" and not _TEXT_HEADER.match(later)):
                break
            thoughts.append(message)
            text = later
        if re.fullmatch(rf"{re.escape(_CHANNEL)}\w*", text):
            text = ""  # The reply is cut short inside a header.
        return "\n".join(thoughts) if thoughts else None, text


def _find(text: str, tools: Tools) -> int:
    header = _CALL_HEADER.search(text)
    return header.start() if header else -1


def _parse(text: str, tools: Tools) -> Iterator[ParsedCall]:
    header, _, body = text.partition(_MESSAGE)
    name = _RECIPIENT.findall(header)[0]
    if name not in tools:
        name = name.partition(" ")[0]  # The type of the content may follow, as in `f json`.
    arguments, rest = leading_json(body)
    if rest.strip():
        raise ValueError(f"its JSON is not followed by {_CALL}")
    yield call_from_object({"name": name, "arguments": arguments})


HARMONY_THOUGHT = _Channels(
    f"{_CHANNEL}analysis{_MESSAGE}", _NEXT_MESSAGE, answer=f"{_CHANNEL}final{_MESSAGE}"
)
HARMONY = Form(
    (" to=functions.",),
    _parse,
    _find,
    stop=_CALL,
    other_examples=(
        f"{_CHANNEL}commentary to=functions.{PROBE_NAME} <|constrain|>json{_MESSAGE}"
        f'{{"{PROBE_KEY}":"{PROBE_VALUE}"}}',
    ),
)
