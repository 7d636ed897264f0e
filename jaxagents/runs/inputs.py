"""What a run rests on besides its config, and which changes to that make it another run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxagents.support.secrets import could_be, without_secrets


@dataclass
class Inputs:
    """A field is empty where it is not known."""

    tasks: str = ""
    """A digest of the training tasks as they were read."""
    data: list[str] | None = None
    """For each training source, a digest of its bytes, or of its tasks if it is no file."""
    corpus: dict[str, str] = field(default_factory=dict)
    """The digest of each of its files."""
    model: dict[str, str] = field(default_factory=dict)
    """The digest of each file in `model/`."""
    start: int | None = None
    """A checksum of the weights of step 0."""
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By function, the keyword arguments that the team and the reward take from their own code."""
    date: str = ""
    """What a chat template takes for today."""
    code: list[tuple[int, str]] = field(default_factory=list)
    """Each version of the team's, the reward's and the rules' code, with its first step."""
    reward: str = ""
    """A digest of the reward function's text, by which a comparison knows it in another run."""
    ways: list[str] = field(default_factory=list)
    """How each of the present evaluation sets is scored."""
    once_regular: list[int] = field(default_factory=list)
    """Steps that were saved for their own sake, though today's config would not do that."""

    def with_code(self, digest: str, step: int) -> list[tuple[int, str]]:
        """The versions, once `step` and those after it are taken with `digest`."""
        earlier = [(first, code) for first, code in self.code if first < step]
        return earlier if earlier and earlier[-1][1] == digest else [*earlier, (step, digest)]


def changed_options(before: Inputs, now: Inputs) -> list[str]:
    return [
        f"the option {name} of {function} was {value!r} and is now {own[name]!r}"
        for function, own in now.options.items()
        for name, value in without_secrets(before.options.get(function, {})).items()
        if not could_be(value, own.get(name, value))
    ]


def changed_files(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The names of those that were rewritten, added or removed."""
    if sorted(before.values()) == sorted(now.values()) and len(now) == 1:
        return []  # One file may take another name.
    return sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))
