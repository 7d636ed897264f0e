"""Counts how many of an untrained team's plans and actions are valid, under a paper-size recipe.

    python benchmarks/valid_replies.py mhgpo MODEL TASKS [--show] [--config.KEY=VALUE]

The recipe keeps its prompts, its limits and its training temperatures. Only the model changes, and
the corpus, which is the tasks' own paragraphs unless `data.corpus` is given. It prints a JSON line.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import jaxagents
from jaxagents.api import run_or_recipe
from jaxagents.config.overrides import parse_flags
from jaxagents.rollout.runner import Rollout, roll_out
from jaxagents.teams.collab.rounds import Work
from jaxagents.teams.flow import Solution
from jaxagents.teams.hierarchy import Inquiry
from jaxagents.teams.search import Findings, search_reward

Verdict = tuple[str, bool]
"""A Verdict names a kind of action, and says whether one such action was valid."""

SETTINGS = {"data.corpus": "", "data.encoder": "", "data.eval": ""}


def verdicts(episode: jaxagents.Episode, task: jaxagents.Task) -> Iterator[Verdict]:
    """Yields a verdict on each action of an episode, by the team's own rules."""
    match result := episode.result:
        case Findings():
            for role, rewards in search_reward(episode, task).local.items():
                yield str(role), not rewards["format"] and bool(result.queries)
        case Solution():
            for record in result.memory:
                yield "plan", record.planned
                if record.planned:
                    yield "command", record.worked
        case Inquiry():
            yield from [("order", True)] * len(result.waves)
            yield "order", result.leader_well_formed
            for report in result.reports:
                yield from [("searcher", True)] * len(report.results)
                yield "searcher", report.well_formed
            for call in episode.calls_of("answerer"):
                yield "answer", bool(call.reply.text) and not call.reply.cut
        case Work():
            # A role that can only wait is not asked, and its turn does not count.
            asked = sum(bool(call.reply.picked) for call in episode.calls)
            invalid = result.workspace.counts["invalid"]
            yield from [("action", True)] * (asked - invalid) + [("action", False)] * invalid
        case _:
            yield "episode", False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("model")
    parser.add_argument("tasks", help="a file, with any range")
    parser.add_argument("--show", action="store_true", help="prints every reply on stderr")
    args, rest = parser.parse_known_args()
    flags = dict(flag.removeprefix("--config.").split("=", 1) for flag in rest)
    overrides = SETTINGS | {"model.name": args.model, "data.train": args.tasks} | parse_flags(flags)
    team = run_or_recipe(args.recipe, overrides, None, trust=True)
    tasks = team.setup.training[0].tasks
    unscored = replace(team.setup.training_rollouts(team.models.chats), reward=None)
    rollouts = [Rollout(task, (team.config.seed, index)) for index, task in enumerate(tasks)]
    episodes = [tree.episodes[0] for tree in roll_out(unscored, team.engine, rollouts)]
    valid, total = Counter[str](), Counter[str]()
    for task, episode in zip(tasks, episodes, strict=True):
        found = list(verdicts(episode, task))
        valid.update(kind for kind, is_valid in found if is_valid)
        total.update(kind for kind, _ in found)
        if args.show:
            print(f"\n## {task.question[:200]} {task.answers} {episode.error}", file=sys.stderr)
            for call in episode.calls:
                print(f"{call.role}: {call.reply.text!r}{' CUT' * call.reply.cut}", file=sys.stderr)
            print("invalid:", [kind for kind, is_valid in found if not is_valid], file=sys.stderr)
    searched = sum(any(use.name == "search" for use in episode.tools) for episode in episodes)
    counts = {kind: [valid[kind], total[kind]] for kind in total}
    line = {"recipe": args.recipe, "tasks": len(tasks), "valid": valid.total() / total.total()}
    print(json.dumps(line | counts | {"tasks_with_a_search": searched}))


if __name__ == "__main__":
    main()
