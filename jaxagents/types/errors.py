"""The kinds of failure that the library tells apart."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input or a bad config. The command line prints the message with no traceback."""


class BadParameter(UserError):
    """A parameter of a call that cannot be honoured."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"`{name}` {problem}.")
        self.name = name


class ActionError(Exception):
    """The policy's own mistake, such as a malformed action or code that ran out of time.

    A team may catch it and go on. Uncaught, it ends the episode, which is scored as a failure.
    """


class Outage(Exception):
    """A tool or a reward failed through no fault of the policy.

    In training and evaluation the call is tried again. If it keeps failing, the episode is left
    out of training, unless the same tool answered other calls meanwhile: then the episode fails.
    """


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, with the nearest one if any is near."""
    names = sorted(known)
    # A key given without its section may be in several, and the likest is not the likeliest.
    nearest = [one for one in names if one.endswith(f".{name}")]
    meant = " or ".join(map(repr, nearest or difflib.get_close_matches(name, names, n=1)))
    hint = f"Did you mean {meant}?" if meant else f"Choose from: {', '.join(names)}."
    return UserError(f"Unknown {kind} {name!r}. {hint}")
