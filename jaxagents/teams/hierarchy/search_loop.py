"""One role that alternates searching and reading in a growing context, and then concludes."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxagents.rollout.team import Team
from jaxagents.teams.hierarchy.loop_prompts import Job, Tagged, Turn
from jaxagents.types.tree import Passage


@dataclass(frozen=True)
class Searched:
    text: str
    """Its report or its answer."""
    results: Sequence[Sequence[Passage]]
    """The hits of each search."""
    well_formed: bool

    @property
    def passages(self) -> list[Passage]:
        return list(dict.fromkeys(passage for hits in self.results for passage in hits))

    def __str__(self) -> str:
        return self.text


async def search_loop(
    team: Team, style: Tagged, job: Job, *, searches: int, hits: int, condense: bool = False
) -> Searched:
    """Retrieved text is only ever in a prompt, so it carries no loss."""
    turns: list[Turn] = []
    results: list[list[Passage]] = []
    while True:
        messages = style.conversation(job, turns)
        move = await style.move(team, job, messages, may_search=len(results) < searches)
        if not (move.searches and move.text) or len(results) == searches:
            well_formed = move.well_formed and not move.searches
            return Searched("" if move.searches else move.text, results, well_formed)
        results.append(await team.search(move.text, hits))
        found = style.results(results[-1])
        if condense and results[-1]:
            found = [await team.ask("condenser", style.condenser(move.text, results[-1]))]
        turns.append(Turn(move.reply, found, last=len(results) == searches))
