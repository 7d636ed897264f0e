"""Runs the reference solutions of MBPP or HumanEval in the sandbox, and names the failures."""

import json
import sys

from jaxagents.data.reading import read_tasks
from jaxagents.teams.collab.coding import failures

for file in sys.argv[1:]:
    tasks, failed = read_tasks(file), {}
    for task in tasks:
        tests = (*task.info["tests"], *task.gold["tests"])
        if cause := max(failures(task.gold["solution"], tests, task, seconds=10)):
            failed[task.id] = cause
    print(json.dumps({"file": file, "tasks": len(tasks), "failed": failed}))
