"""What a run rests on besides its config: its data, its code and its starting weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Inputs:
    """Holds what `config.json` stores under `inputs`. A field is empty where it is not known.

    Attributes:
        tasks: A digest of the training tasks as they were read.
        data: For each training source, a digest of its bytes, or of its tasks if it is no file.
        corpus: The digest of each of the corpus's files.
        model: The digest of each file in `model/`.
        start: A checksum of the weights of step 0.
        options: For the team and the reward, the keyword arguments that come from their own code.
        date: What a chat template takes for today.
        code: Each version of the team's, the reward's and the rules' code, with its first step.
        reward: A digest of the reward function, by which a comparison knows it in another run.
        ways: The fingerprint of each of the present evaluation sets.
        once_regular: Steps that were saved for their own sake, as today's config would not do.
    """

    tasks: str = ""
    data: list[str] | None = None
    corpus: dict[str, str] = field(default_factory=dict)
    model: dict[str, str] = field(default_factory=dict)
    start: int | None = None
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    date: str = ""
    code: list[tuple[int, str]] = field(default_factory=list)
    reward: str = ""
    ways: list[str] = field(default_factory=list)
    once_regular: list[int] = field(default_factory=list)

    def with_code(self, digest: str, step: int) -> list[tuple[int, str]]:
        """Returns the code's versions, given that `digest` takes `step` and those after it."""
        earlier = [(first, code) for first, code in self.code if first < step]
        return earlier if earlier and earlier[-1][1] == digest else [*earlier, (step, digest)]


def changed_files(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the names of the files that were rewritten, added or removed."""
    if sorted(before.values()) == sorted(now.values()) and len(now) == 1:
        return []  # One file may take another name.
    return sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))
