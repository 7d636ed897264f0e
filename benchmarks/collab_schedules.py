"""Compares a trained collaborative team with the untrained one, and with one agent alone."""

import argparse
import json
import time
from collections.abc import Iterator
from statistics import fmean

import jaxagents as ja
from jaxagents.assembly.datasets import read_datasets
from jaxagents.runs.logs.scores import mean_and_error

ALONE = "one agent"
# Each arm has a checkpoint's step, where None is the latest, and a schedule.
ARMS = {
    "trained team": (None, "parallel"),
    "untrained team": (0, "parallel"),
    "untrained, in sequence": (0, "sequential"),
    ALONE: (0, "solo"),
}


def teams(folder: str, data: str) -> Iterator[tuple[str, ja.TrainedTeam]]:
    """Yields each arm's name and its team, loaded from the run in `folder`."""
    for arm, (step, schedule) in ARMS.items():
        changes = {"team_options.schedule": schedule, "data.eval": data}
        yield arm, ja.load(folder, changes, step=step)


def times(loaded: dict[str, ja.TrainedTeam], count: int) -> Iterator[dict]:
    """Yields each arm's seconds for a task, over `count` tasks that run one at a time.

    The arms take turns, since a machine's speed drifts.
    """
    config = loaded[ALONE].config
    seconds: dict[str, list[float]] = {arm: [] for arm in loaded}
    for task in read_datasets(config.data.eval, config)[0].tasks[: count + 1]:
        for arm, team in loaded.items():
            start = time.perf_counter()
            team.run([task])
            seconds[arm].append(time.perf_counter() - start)
    for arm, (_, *warm) in seconds.items():  # The first task compiles.
        mean, error = mean_and_error(warm)
        ratio = mean / fmean(seconds[ALONE][1:])
        yield {"arm": arm, "seconds": mean, "seconds_se": error, "against_one_agent": ratio}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("data", metavar="FILE", help="the held-out tasks")
    parser.add_argument("--time", type=int, metavar="N", help="time N tasks, in place of scoring")
    args = parser.parse_args()
    arms = teams(args.folder, args.data)
    if args.time:
        lines = times(dict(arms), args.time)
    else:
        lines = ({"arm": arm, **summary} for arm, team in arms for summary in team.evaluate())
    for line in lines:
        print(json.dumps(line), flush=True)
