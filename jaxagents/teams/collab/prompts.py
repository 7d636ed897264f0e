"""Turns a role's observation into its prompts, in a style for each size of model.

A role is asked twice in a turn: to choose an action, and then to write any text that it needs.
What roles share comes first in a prompt, so that it is computed only once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from jaxagents.rollout.team import Team
from jaxagents.teams.collab.workspace import EDITS, WAIT, Action, Observation, Workspace
from jaxagents.teams.prompting import END_OF_QUOTE, Options
from jaxagents.text.fences import unfenced
from jaxagents.text.prompts import trimmable
from jaxagents.types.tree import Reply

_MEANINGS = {
    "plan": "say what each part should hold, so that the others can start",
    "draft": "write this part",
    "repair": "rewrite this flagged part",
    "integrate": "accept the drafted parts, as only accepted parts count",
    "review": "flag this part with a comment",
    "confirm": "search for a fact, for all to see",
    "probe": "add a test of your own",
    "lint": "check the accepted code for errors",
    "test": "run the visible tests and the team's own",
    "note": "write to your private scratchpad",
    "finalize": "deliver the accepted parts as they are, and end the work",
    "handoff": "give up, and hand the work to a person",
    "wait": "do nothing this round",
}
_CODE_REQUESTS = {
    "plan": "Say in one sentence what {} should do.",
    "draft": "Write {}, and nothing else.",
    "repair": "Write {} again, mending what was flagged, and nothing else.",
}
_REQUESTS = {
    "plan": "Say in one sentence what the part `{}` should hold.",
    "draft": "Write the part `{}`, and nothing else.",
    "repair": "Write the part `{}` again, mending what was flagged, and nothing else.",
    "review": "Say in one sentence what would most improve the part `{}`.",
    "confirm": "Write one search query for a fact that should be checked.",
    "probe": "Write one Python assert statement that tests the program.",
    "note": "Write a short note for your own later turns.",
}
_FULL_PREFIXES = {
    "plan": 'In one sentence: "',
    "review": 'In one sentence: "',
    "confirm": 'Search query: "',
}
_ASSERT = "assert"
_GUIDED_PREFIXES = {
    "plan": "The part `{}` should",
    "draft": "The main point of the {} is that",
    "repair": "In better words, the main point of the {} is that",
    "review": "The part `{}` needs",
    "confirm": 'Search query: "',
    "probe": "```python\n# One assert statement\n",
}
_CODE_REQUEST = "Keep the code short."
_PROSE_REQUEST = "Explain the {} in plain words."
_GUIDED_BRIEF_TOKENS = 160


@dataclass(frozen=True)
class Plain:
    """Prompts a capable model. It sees the whole workspace, and what each of its actions does.

    This is the style `full`. The other styles override the methods in which they differ.
    """

    message_tokens: int
    is_code: bool
    scribe: str = ""
    # At the start of a reply, an action that seldom opens a sentence would hardly ever be chosen.
    choice_prefix: ClassVar[str] = "The most helpful action is `"

    def offered(self, workspace: Workspace, verbs: Sequence[str]) -> list[Any]:
        """Returns the actions that a role with these verbs may take now.

        A role that has none of its own only waits, and so is not asked. A hand-off is offered only
        while a part is flagged, or an untrained planner would give up before any work is done.
        """
        verbs = [verb for verb in verbs if verb != "handoff" or workspace.feedback]
        allowed = list(filter(workspace.allows, workspace.actions(verbs)))
        return [*allowed, Action("note"), WAIT] if allowed else [WAIT]

    def view(self, seen: Observation) -> list[Any]:
        """Returns the observation as parts of a prompt."""
        parts = [
            [
                f"\n\nPart `{part}` is {status}.",
                _under("Plan", seen.plan.get(part)),
                _under("Content", seen.accepted.get(part)),
                _under("Flagged", seen.feedback.get(part)),
            ]
            for part, status in seen.status.items()
        ]
        shared = [_under("\nConfirmed facts", seen.facts), _under("\nChanges", seen.changelog)]
        private = [f"\n\nYou are {seen.role}.", _under("Your scratchpad", seen.scratchpad)]
        return [trimmable(seen.brief), parts, shared, private]

    def choosing(self, seen: Observation, offered: Sequence[Action]) -> list[Any]:
        """Returns the prompt in which a role chooses its action."""
        listing = "".join(f"\n{action}: {_MEANINGS[action.verb]}" for action in offered)
        request = "All roles act at once, and two edits of one part conflict. You may now:"
        return [self.view(seen), f"\n\n{request}{listing}\n\nName the one that helps the most."]

    def writing(self, seen: Observation, action: Action) -> list[Any]:
        """Returns the prompt in which a role writes its action's text."""
        request = _REQUESTS[action.verb].format(action.part)
        if self.is_code and action.verb in _CODE_REQUESTS:
            # Asked for "the part `main`", a model would give its function that name.
            request = _CODE_REQUESTS[action.verb].format(seen.purposes[action.part])
        return [self.view(seen), "\n\n", request]

    def framing(self, action: Action) -> Options:
        """Returns how the text of this action is begun and ended."""
        if action.verb == "probe":
            return {"prefix": f"```python\n{_ASSERT}", "stop": ("```", "\n")}
        if action.verb in EDITS and self.is_code:
            return {"prefix": "```python\n", "stop": "```"}
        if action.verb in EDITS:
            return {"prefix": "Here it is, as one paragraph in my own words:\n\n", "stop": "\n\n"}
        if action.verb == "note":
            return {}
        return {"prefix": _FULL_PREFIXES[action.verb], "stop": END_OF_QUOTE}

    async def write(self, team: Team, seen: Observation, action: Action) -> Reply:
        """Asks a role for its action's text, or asks the scribe if the team has one."""
        limit = None if action.verb in EDITS else self.message_tokens
        prompt = self.writing(seen, action)
        role = self.scribe or seen.role
        return await team.ask(role, prompt, max_tokens=limit, **self.framing(action))

    def text_of(self, reply: Reply) -> str:
        """Returns what goes into the workspace. Code loses its Markdown fence."""
        text = (unfenced(reply.text) if self.is_code else reply.text).strip()
        return f"{_ASSERT} {text}" if text and reply.prefix.endswith(_ASSERT) else text


def _under(heading: str, material: Any, tokens: int | None = None) -> list[Any]:
    """Returns trimmable material under a heading, or nothing if there is no material."""
    return [f"\n{heading}:\n", trimmable(material, tokens)] if material else []


class Guided(Plain):
    """Prompts a small pretrained model. It has fewer actions, and its reply is begun.

    It chooses from the parts' states alone, and writes with only its own part in view. Calls then
    share most of their prompts, which makes a step several times as fast.
    """

    choice_prefix = ""
    withheld: tuple[str, ...] = ("handoff",)  # It would give up before any work is rewarded.

    def offered(self, workspace: Workspace, verbs: Sequence[str]) -> list[Any]:
        """Returns the actions that are allowed now, with no note."""
        kept = [verb for verb in (*verbs, WAIT.verb) if verb not in self.withheld]
        return list(filter(workspace.allows, workspace.actions(kept)))

    def choosing(self, seen: Observation, offered: Sequence[Action]) -> list[Any]:
        """Returns the parts' states and the names of the actions."""
        status = " ".join(f"`{part}` is {status}." for part, status in seen.status.items())
        names = ", ".join(map(str, offered))
        return [f"{status}\nYou are {seen.role}. Reply with one of: {names}."]

    def writing(self, seen: Observation, action: Action) -> list[Any]:
        """Returns one part and its share of the brief. A draft also sees the plan and last fact."""
        verb, part = action
        request = _REQUESTS[verb]
        if verb in EDITS:
            request = _CODE_REQUEST if self.is_code else _PROSE_REQUEST
        return [
            trimmable(seen.shares.get(part, seen.brief), _GUIDED_BRIEF_TOKENS),
            _under("Confirmed", seen.facts[-1:] if verb == "draft" else (), self.message_tokens),
            _under("Plan", seen.plan.get(part) if verb == "draft" else ""),
            _under("Content", seen.accepted.get(part)),
            _under("Flagged", seen.feedback.get(part)),
            f"\n\n{request.format(part)}",
        ]

    def framing(self, action: Action) -> Options:
        """Returns a prefix that opens a code block or a sentence, and the stop strings for it."""
        if self.is_code and action.verb in EDITS:
            # Left alone, it goes on to examples of use, and is cut off in the middle of one.
            return {"prefix": "```python\n", "stop": ("```", "\n#", "\nassert", "\nprint")}
        prefix = _GUIDED_PREFIXES[action.verb].format(action.part)
        return {"prefix": prefix, "stop": "\n" if action.verb in EDITS else END_OF_QUOTE}


class Terse(Guided):
    """Prompts the generated worlds' tiny models. A prompt ends in what the role is to do."""

    withheld = ()

    def choosing(self, seen: Observation, offered: Sequence[Action]) -> list[Any]:
        """Returns the brief, the parts' states, the role's last fault if any, and its name."""
        status = " ".join(f"{part} {status}" for part, status in seen.status.items())
        return [seen.brief, f"\n{status}\n", trimmable(seen.scratchpad[-1:]), f" {seen.role} ?"]

    def writing(self, seen: Observation, action: Action) -> list[Any]:
        """Returns the brief and the action."""
        return [seen.brief, f"\n{action} :"]

    def framing(self, action: Action) -> Options:
        """Returns no prefix and no stop string."""
        return {}


STYLES = {"full": Plain, "guided": Guided, "terse": Terse}
