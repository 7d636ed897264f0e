"""Defines the kinds of failure that the library tells apart, by whose fault each one is."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A UserError reports bad input or a bad config, and stops the run.

    Its one argument is a message that names the cause. The command line prints that message with
    no traceback.

    Example:
        try:
            jaxagents.train("mhgpo:demo", "runs/demo", {"stepz": 10})
        except jaxagents.UserError as error:
            print(error)
    """


class BadParameter(UserError):
    """A BadParameter reports a parameter of a model call that cannot be honoured.

    Args:
        name: The parameter. The gateway sends it to the client as the error's `param`.
        problem: The rest of a sentence that begins with the name.

    Example:
        >>> str(BadParameter("top_p", "must be at most 1"))
        '`top_p` must be at most 1.'
    """

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"`{name}` {problem}.")
        self.name = name


class ActionError(Exception):
    """An ActionError reports the policy's own mistake, such as a malformed action.

    A team, a tool or a reward raises it with a message. A team may catch it and go on. If nothing
    catches it, the episode ends and is scored as a failure.

    Example:
        reply = await team.ask("player", "Name a column from 1 to 7.")
        if not reply.text.isdigit():
            raise jaxagents.ActionError(f"{reply.text!r} is not a column.")
    """


class Outage(Exception):
    """An Outage reports that a tool or a reward failed through no fault of the policy.

    Its one argument is a message. In training and evaluation the call is tried again. If it keeps
    failing, the episode is left out of training. But if the same tool answered other calls
    meanwhile, the reply is to blame, and the episode is scored as a failure.

    Example:
        def look_up(query):
            if not database.is_ready():
                raise jaxagents.Outage("The database is restarting.")
            return database.search(query)
    """


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """Returns the error for a name that is not among `known`. It suggests the nearest, if any."""
    names = sorted(known)
    # A config key without its section may be in several sections, so all of those are suggested.
    in_sections = [candidate for candidate in names if candidate.endswith(f".{name}")]
    meant = " or ".join(map(repr, in_sections or difflib.get_close_matches(name, names, n=1)))
    hint = f"Did you mean {meant}?" if meant else f"Choose from: {', '.join(names)}."
    return UserError(f"Unknown {kind} {name!r}. {hint}")
