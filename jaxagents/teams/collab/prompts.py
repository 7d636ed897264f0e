"""An observation as a prompt, in a style for each size of model. What roles share comes first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxagents.rollout.team import Team
from jaxagents.teams.collab.workspace import WAIT, Action, Observation, Workspace
from jaxagents.text.fences import unfenced
from jaxagents.text.prompts import trimmable
from jaxagents.types.tree import Reply

_MEANINGS = {
    "plan": "say what each part should hold; needed before any draft",
    "draft": "write an open part; two edits of one part in a round conflict",
    "repair": "rewrite a flagged part",
    "integrate": "accept the drafted parts; only accepted parts count",
    "review": "flag an accepted part with a comment",
    "confirm": "look a fact up, for all to see",
    "probe": "add a test of your own",
    "lint": "check the accepted code for errors",
    "test": "run the visible tests and the team's own",
    "note": "write to your private scratchpad",
    "finalize": "deliver the accepted parts",
    "handoff": "give up, and hand the work to a person",
    "wait": "do nothing this round",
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
_OPENINGS = {
    "plan": "The part `{}` should",
    "draft": 'Here is the {} in simple words: "',
    "repair": 'Here is the {} in better words: "',
    "review": "The part `{}` needs",
    "confirm": 'Search query: "',
    "probe": "```python\n# One assert statement\n",
}
_CODE_REQUEST = "Keep the code short."
_GUIDED_BRIEF_TOKENS = 160


@dataclass(frozen=True)
class Plain:
    """For a capable model. It is offered all its actions, and must mind their preconditions."""

    code: bool
    message_tokens: int

    def offered(self, workspace: Workspace, verbs: Sequence[str]) -> list[Any]:
        return workspace.actions([*verbs, "note", WAIT.verb])

    def view(self, seen: Observation) -> list[Any]:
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
        own = [f"\n\nYou are {seen.role}.", _under("Your scratchpad", seen.scratchpad)]
        return [trimmable(seen.brief), parts, shared, own]

    def choosing(self, seen: Observation, offered: Sequence[Action]) -> list[Any]:
        verbs = dict.fromkeys(action.verb for action in offered)
        listing = "".join(f"\n{verb}: {_MEANINGS[verb]}" for verb in verbs)
        return [self.view(seen), f"\n\nAll roles act at once. Your actions:{listing}\n\nName one."]

    def writing(self, seen: Observation, action: Action) -> list[Any]:
        return [self.view(seen), "\n\n", _REQUESTS[action.verb].format(action.part)]

    def framing(self, seen: Observation, action: Action) -> dict[str, Any]:
        """How the reply is begun and ended."""
        return {}

    async def write(self, team: Team, seen: Observation, action: Action) -> tuple[Reply, str]:
        limit = None if action.verb in ("draft", "repair") else self.message_tokens
        prompt, framing = self.writing(seen, action), self.framing(seen, action)
        reply = await team.ask(seen.role, prompt, max_tokens=limit, **framing)
        return reply, (unfenced(reply.text) if self.code else reply.text).strip()


def _under(heading: str, material: Any, tokens: int | None = None) -> list[Any]:
    return [f"\n{heading}:\n", trimmable(material, tokens)] if material else []


class Guided(Plain):
    """For a small pretrained model. It is offered only what it may do, and its reply is begun.

    It chooses from the parts' states alone, and writes with only its own part in view. Calls then
    share most of their prompts, which makes a step several times as fast.
    """

    withheld: tuple[str, ...] = ("handoff",)  # It would give up before any work is rewarded.

    def offered(self, workspace: Workspace, verbs: Sequence[str]) -> list[Any]:
        kept = [verb for verb in (*verbs, WAIT.verb) if verb not in self.withheld]
        return list(filter(workspace.allows, workspace.actions(kept)))

    def choosing(self, seen: Observation, offered: Sequence[Action]) -> list[Any]:
        status = " ".join(f"`{part}` is {status}." for part, status in seen.status.items())
        names = ", ".join(map(str, offered))
        return [f"{status}\nYou are {seen.role}. Reply with one of: {names}."]

    def writing(self, seen: Observation, action: Action) -> list[Any]:
        part, drafts = action.part, action.verb == "draft"
        request = _CODE_REQUEST if self._writes_code(action) else _REQUESTS[action.verb]
        return [
            trimmable(seen.brief, _GUIDED_BRIEF_TOKENS),
            _under("Confirmed", drafts and seen.facts[-1:], self.message_tokens),
            _under("Plan", drafts and seen.plan.get(part)),
            _under("Content", seen.accepted.get(part)),
            _under("Flagged", seen.feedback.get(part)),
            f"\n\n{request.format(part)}",
        ]

    def framing(self, seen: Observation, action: Action) -> dict[str, Any]:
        if self._writes_code(action):
            # Left alone, it goes on to examples of use, and is cut off in the middle of one.
            return {"prefix": "```python\n", "stop": ("```", "\n#", "\nassert", "\nprint")}
        return {"prefix": _OPENINGS[action.verb].format(action.part), "stop": ('"', "\n")}

    def _writes_code(self, action: Action) -> bool:
        return self.code and action.verb in ("draft", "repair")


class Terse(Guided):
    """For the generated worlds' tiny models. A prompt ends in the role and what it is to do."""

    withheld = ()

    def view(self, seen: Observation) -> list[Any]:
        status = " ".join(f"{part} {status}" for part, status in seen.status.items())
        return [seen.brief, f"\n{status}\n", trimmable(seen.scratchpad[-1:]), f" {seen.role}"]

    def choosing(self, seen: Observation, offered: Sequence[Action]) -> list[Any]:
        return [self.view(seen), " ?"]

    def writing(self, seen: Observation, action: Action) -> list[Any]:
        return [seen.brief, f"\n{action} :"]

    def framing(self, seen: Observation, action: Action) -> dict[str, Any]:
        return {}


STYLES = {"full": Plain, "guided": Guided, "terse": Terse}
