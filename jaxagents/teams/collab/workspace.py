"""Holds the shared workspace: its state, what a role may see of it, and what each action does.

A product is made of named parts. Each goes from `unplanned` to `open`, `drafted` and `accepted`. A
review or a failed check makes an accepted part `flagged`, and a repair makes it `drafted` again.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

EDITS = ("draft", "repair")
_ON_A_PART = (*EDITS, "review")
_CHANGELOG_LINES = 6
_MAX_ITEMS = 3  # Confirmed facts, and tests of the team's own.


class Action(NamedTuple):
    """Names what a role does, and for some verbs the part that it does it to."""

    verb: str
    part: str = ""

    def __str__(self) -> str:
        return f"{self.verb} {self.part}".strip()


WAIT = Action("wait")


class Move(NamedTuple):
    """Holds a role's action in one round, and what came of it."""

    role: str
    action: Action
    texts: Sequence[str] = ()
    """This is what the role wrote. A plan has a text for each part."""
    result: str = ""
    """This is what its tool gave. For lint and test it says what is wrong, if anything."""
    tokens: int = 0
    """The role generated this many tokens to choose the action and to write its texts."""


class Observation(NamedTuple):
    """Holds all that a role may see of the workspace. The mappings are by part."""

    role: str
    brief: str
    purposes: Mapping[str, str]
    shares: Mapping[str, str]
    status: Mapping[str, str]
    plan: Mapping[str, str]
    accepted: Mapping[str, str]
    feedback: Mapping[str, str]
    facts: Sequence[str]
    changelog: Sequence[str]
    scratchpad: Sequence[str]


@dataclass
class Workspace:
    """Holds the state of one collaboration, which changes a round at a time through `apply`."""

    brief: str
    parts: Sequence[str]
    purposes: Mapping[str, str] = field(default_factory=dict)
    """This says in words what a part is, where its name does not."""
    shares: Mapping[str, str] = field(default_factory=dict)
    """This gives a part its own share of the brief, for a model that cannot find it there."""
    plan: dict[str, str] = field(default_factory=dict)
    drafts: dict[str, str] = field(default_factory=dict)
    """These parts are written, and not yet integrated."""
    accepted: dict[str, str] = field(default_factory=dict)
    feedback: dict[str, str] = field(default_factory=dict)
    """This says what is wrong with each flagged part."""
    facts: list[str] = field(default_factory=list)
    probes: list[str] = field(default_factory=list)
    """These are the tests that the team wrote itself."""
    checked: set[Action] = field(default_factory=set)
    """These checks have been made of the accepted content as it now is."""
    changelog: list[str] = field(default_factory=list)
    scratchpads: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter[str] = field(default_factory=Counter)
    """This counts `turns`, the `invalid`, `redundant` and `conflicting`, and `message_tokens`."""
    ending: str = ""
    """Once the work is over, this is `finalize`, `handoff` or `budget`."""

    @property
    def product(self) -> dict[str, str]:
        """Returns the text of each accepted part, in the parts' order."""
        return {part: self.accepted[part] for part in self.parts if part in self.accepted}

    def observe(self, role: str) -> Observation:
        """Returns what this role sees now. It sees no draft, and no other role's scratchpad."""
        return Observation(
            role,
            self.brief,
            self.purposes,
            self.shares,
            {part: self._status(part) for part in self.parts},
            dict(self.plan),
            self.product,
            dict(self.feedback),
            tuple(self.facts),
            tuple(self.changelog[-_CHANGELOG_LINES:]),
            tuple(self.scratchpads[role]),
        )

    def _status(self, part: str) -> str:
        if part in self.drafts:
            return "drafted"
        if part in self.accepted:
            return "flagged" if part in self.feedback else "accepted"
        return "open" if self.plan else "unplanned"

    def actions(self, verbs: Sequence[str]) -> list[Action]:
        """Returns every action with one of these verbs, whether or not it is allowed now."""
        targets = {verb: self.parts if verb in _ON_A_PART else [""] for verb in verbs}
        return [Action(verb, part) for verb in verbs for part in targets[verb]]

    def texts_needed(self, action: Action) -> list[Action]:
        """Returns an action for each text that this one needs. A plan needs one for each part."""
        if action.verb == "plan":
            return [Action("plan", part) for part in self.parts]
        return [action] if action.verb in (*_ON_A_PART, "confirm", "probe", "note") else []

    def allows(self, action: Action) -> bool:
        """Returns whether the action's precondition holds."""
        status = self._status(action.part)
        return {
            "plan": not self.plan,
            "draft": status == "open",
            "repair": status == "flagged",
            "integrate": bool(self.drafts),
            "review": status == "accepted" and action not in self.checked,
            "confirm": bool(self.plan) and len(self.facts) < _MAX_ITEMS,
            "probe": bool(self.plan) and len(self.probes) < _MAX_ITEMS,
            "lint": bool(self.accepted) and action not in self.checked,
            "test": bool(self.accepted) and action not in self.checked,
            "finalize": bool(self.accepted),
        }.get(action.verb, True)

    def apply(self, moves: Sequence[Move]) -> None:
        """Plays one round. Its moves are simultaneous, so each is judged by the state before it."""
        valid = [self.allows(move.action) and all(move.texts) for move in moves]
        earlier_drafts = dict(self.drafts)
        taken: set[Action] = set()
        for move, is_valid in zip(moves, valid, strict=True):
            self.counts["turns"] += 1
            if not is_valid:
                self._count_fault("invalid", move)
            elif move.action.verb in EDITS and move.action in taken:
                self._count_fault("conflicting", move)
            elif self._is_redundant(move):
                self._count_fault("redundant", move)
            elif move.action != WAIT:
                taken.add(move.action)
                self._carry_out(move, earlier_drafts)

    def _count_fault(self, fault: str, move: Move) -> None:
        self.counts[fault] += 1
        self.scratchpads[move.role].append(f"{move.action} {fault}")

    def _is_redundant(self, move: Move) -> bool:
        if move.action.verb == "repair":
            return move.texts[0] == self.accepted[move.action.part]
        if move.action.verb == "probe":
            return move.texts[0] in self.probes
        return move.action.verb == "confirm" and move.result in ("", *self.facts)

    def _carry_out(self, move: Move, earlier_drafts: Mapping[str, str]) -> None:
        """Changes the state by one valid move. Only earlier rounds' drafts can be integrated."""
        verb, part = move.action
        if verb == "note":
            self.scratchpads[move.role].append(move.texts[0])
            return
        self.changelog.append(f"{move.role} {move.action}")
        if verb in ("plan", "review"):
            self.counts["message_tokens"] += move.tokens
        if verb == "plan":
            self.plan = dict(zip(self.parts, move.texts, strict=True))
        elif verb in EDITS:
            self.drafts[part] = move.texts[0]
        elif verb == "integrate":
            self.accepted |= earlier_drafts
            for integrated in earlier_drafts:
                self.drafts.pop(integrated, None)
                self.feedback.pop(integrated, None)
            self.checked.clear()
        elif verb == "review":
            self.checked.add(move.action)
            self.feedback[part] = move.texts[0]
        elif verb in ("lint", "test"):
            self.checked.add(move.action)
            self.changelog[-1] += " failed" if move.result else " passed"
            # The result replaces what this check said before. A failure flags every accepted part.
            tag = f"{verb}: "
            self.feedback = {p: why for p, why in self.feedback.items() if not why.startswith(tag)}
            if move.result:
                self.feedback |= dict.fromkeys(self.accepted, tag + move.result)
        elif verb == "confirm":
            self.facts.append(move.result)
        elif verb == "probe":
            self.probes.append(move.texts[0])
            self.checked.discard(Action("test"))
        else:
            self.ending = verb
