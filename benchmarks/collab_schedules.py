"""Sets a trained collaborative team beside the untrained one, and beside one agent alone.

Scores come from all the held-out tasks at once. For the time, some run one at a time.
"""

import argparse
import json
import time

import jaxagents as ja
from jaxagents.run.datasets import read_datasets
from jaxagents.run.evaluation import mean_and_error

ARMS = {
    "trained team": (None, "parallel"),
    "untrained team": (0, "parallel"),
    "untrained, in sequence": (0, "sequential"),
    "one agent": (0, "solo"),
}


def seconds_per_task(team: ja.TrainedTeam, count: int) -> tuple[float, float]:
    first, *tasks = read_datasets(team.config.data.eval, team.config)[0].tasks[: count + 1]
    team.run([first])  # It may compile.
    seconds = []
    for task in tasks:
        start = time.perf_counter()
        team.run([task])
        seconds.append(time.perf_counter() - start)
    return mean_and_error(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("data", metavar="FILE", help="the held-out tasks")
    parser.add_argument("--timed", type=int, default=8, metavar="N", help="tasks to time")
    args = parser.parse_args()
    for arm, (step, schedule) in ARMS.items():
        changes = {"team_options.schedule": schedule, "data.eval": args.data}
        team = ja.load(args.folder, changes, step=step)
        for summary in team.evaluate():
            print(json.dumps({"arm": arm, **summary}), flush=True)
        mean, error = seconds_per_task(team, args.timed)
        print(json.dumps({"arm": arm, "seconds": mean, "seconds_se": error}), flush=True)
