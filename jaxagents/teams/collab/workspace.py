"""The shared workspace: its state, what a role may see of it, and what each action does."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_CHANGELOG_LINES = 6
_MAX_ITEMS = 3  # Confirmed facts, and tests of the team's own.
_ON_A_PART = ("draft", "repair", "review")


class Action(NamedTuple):
    verb: str
    part: str = ""

    def __str__(self) -> str:
        return f"{self.verb} {self.part}".strip()


WAIT = Action("wait")


class Move(NamedTuple):
    """A role's action in one round."""

    role: str
    action: Action
    texts: Sequence[str] = ()
    """What it wrote. A plan has a text for each part."""
    result: str = ""
    """What its tool gave. For lint and test, what is wrong, if anything."""
    tokens: int = 0


class Content(NamedTuple):
    author: str
    text: str


@dataclass(frozen=True)
class Observation:
    """All that a role's prompt is made from."""

    role: str
    brief: str
    status: Mapping[str, str]
    plan: Mapping[str, str]
    accepted: Mapping[str, str]
    feedback: Mapping[str, str]
    facts: Sequence[str]
    changelog: Sequence[str]
    scratchpad: Sequence[str]


@dataclass
class Workspace:
    brief: str
    parts: Sequence[str]
    plan: dict[str, str] = field(default_factory=dict)
    drafts: dict[str, Content] = field(default_factory=dict)
    """Written, and not yet integrated."""
    accepted: dict[str, Content] = field(default_factory=dict)
    feedback: dict[str, str] = field(default_factory=dict)
    facts: list[str] = field(default_factory=list)
    probes: list[str] = field(default_factory=list)
    """Tests that the team wrote itself."""
    checked: set[Action] = field(default_factory=set)
    """The checks that the accepted content has had."""
    changelog: list[str] = field(default_factory=list)
    scratchpads: dict[str, list[str]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    """Turns; the invalid, redundant and conflicting ones; and the tokens of messages."""
    ending: str = ""

    @property
    def product(self) -> dict[str, Content]:
        return {part: self.accepted[part] for part in self.parts if part in self.accepted}

    def observe(self, role: str) -> Observation:
        return Observation(
            role,
            self.brief,
            {part: self._status(part) for part in self.parts},
            dict(self.plan),
            {part: content.text for part, content in self.product.items()},
            dict(self.feedback),
            tuple(self.facts),
            tuple(self.changelog[-_CHANGELOG_LINES:]),
            tuple(self.scratchpads.get(role, ())),
        )

    def _status(self, part: str) -> str:
        if part in self.drafts:
            return "drafted"
        if part in self.accepted:
            return "flagged" if part in self.feedback else "accepted"
        return "open" if self.plan else "unplanned"

    def actions(self, verbs: Sequence[str]) -> list[Action]:
        return [
            Action(v, part) for v in verbs for part in (self.parts if v in _ON_A_PART else [""])
        ]

    def steps_of(self, action: Action) -> list[Action]:
        """The texts that an action needs."""
        if action.verb == "plan":
            return [Action("plan", part) for part in self.parts]
        return [action] if action.verb in (*_ON_A_PART, "confirm", "probe", "note") else []

    def allows(self, action: Action) -> bool:
        """Whether the action's precondition holds."""
        status, unchecked = action.part and self._status(action.part), action not in self.checked
        return {
            "plan": not self.plan,
            "draft": status == "open",
            "repair": status == "flagged",
            "integrate": bool(self.drafts),
            "review": status == "accepted" and unchecked,
            "confirm": bool(self.plan) and len(self.facts) < _MAX_ITEMS,
            "probe": bool(self.plan) and len(self.probes) < _MAX_ITEMS,
            "lint": bool(self.accepted) and unchecked,
            "test": bool(self.accepted) and unchecked,
            "finalize": bool(self.accepted),
        }.get(action.verb, True)

    def apply(self, moves: Sequence[Move]) -> None:
        """One round. Its moves are simultaneous, so each is judged by the state before it."""
        valid = [self.allows(move.action) and all(move.texts) for move in moves]
        ready, edited = dict(self.drafts), set[str]()
        for move, is_valid in zip(moves, valid, strict=True):
            self.counts["turns"] += 1
            editing = move.action.verb in ("draft", "repair")
            if not is_valid:
                self._count("invalid", move)
            elif editing and move.action.part in edited:
                self._count("conflicting", move)
            elif self._is_redundant(move):
                self._count("redundant", move)
            elif move.action != WAIT:
                edited |= {move.action.part} if editing else set()
                self._carry_out(move, ready)

    def _count(self, fault: str, move: Move) -> None:
        self.counts[fault] += 1
        self.scratchpads.setdefault(move.role, []).append(f"{move.action} {fault}")

    def _is_redundant(self, move: Move) -> bool:
        verb = move.action.verb
        if verb == "repair":
            return move.texts[0] == self.accepted[move.action.part].text
        if verb == "probe":
            return move.texts[0] in self.probes
        return verb == "confirm" and move.result in ("", *self.facts)

    def _carry_out(self, move: Move, ready: Mapping[str, Content]) -> None:
        (verb, part), text = move.action, "".join(move.texts[:1])
        if verb == "note":
            self.scratchpads.setdefault(move.role, []).append(text)
            return
        self.changelog.append(f"{move.role} {move.action}")
        self.counts["message_tokens"] += move.tokens if verb in ("plan", "review") else 0
        if verb == "plan":
            self.plan = dict(zip(self.parts, move.texts, strict=True))
        elif verb in ("draft", "repair"):
            self.drafts[part] = Content(move.role, text)
        elif verb == "integrate":
            self.accepted |= ready
            self.drafts = {name: new for name, new in self.drafts.items() if name not in ready}
            self.feedback = {name: old for name, old in self.feedback.items() if name not in ready}
            self.checked.clear()
        elif verb == "review":
            self.checked.add(move.action)
            self.feedback[part] = text
        elif verb in ("lint", "test"):
            self.checked.add(move.action)
            self.changelog[-1] += " failed" if move.result else " passed"
            others = {p: old for p, old in self.feedback.items() if not old.startswith(f"{verb}: ")}
            flagged = dict.fromkeys(self.accepted if move.result else (), f"{verb}: {move.result}")
            self.feedback = others | flagged
        elif verb == "confirm":
            self.facts.append(move.result)
        elif verb == "probe":
            self.probes.append(text)
            self.checked.discard(Action("test"))
        else:
            self.ending = verb
