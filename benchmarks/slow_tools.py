"""Times a rollout of 64 episodes that each wait in a blocking tool, against one with no wait."""

import json
import tempfile
import time

import jaxagents as ja


async def team_with_a_wait(team: ja.Team, task: ja.Task) -> ja.Reply:
    """Asks a role a few times, waits in a blocking tool, and asks once more."""
    # Episodes reach the tool at different times, as they do in a real team.
    for _ in range(task.info["calls_before"]):
        await team.ask("agent", task.question)
    await team.use(time.sleep, task.info["wait"])
    return await team.ask("agent", task.question)


def seconds(trained: ja.TrainedTeam, wait: float) -> float:
    """Returns how long 64 episodes take when each waits for `wait` seconds."""
    tasks = [ja.Task("where", info={"calls_before": 1 + n % 8, "wait": wait}) for n in range(64)]
    start = time.perf_counter()
    trained.run(tasks)
    return time.perf_counter() - start


def main() -> None:
    """Prints a JSON line without `rollout.overlap`, and one with it."""
    config = {
        "model.name": "tiny",
        "team": team_with_a_wait,
        "data.train": "world:train",
        "role": {"max_prompt_tokens": 56, "max_tokens": 8},
        "eval.sample": True,
        "steps": 0,
    }
    with tempfile.TemporaryDirectory() as folder:
        ja.train(config, folder)
        teams = {on: ja.load(folder, {"rollout.overlap": on}) for on in (False, True)}
        for overlap, trained in teams.items():
            _compiling, no_wait, waiting = (seconds(trained, wait) for wait in (0, 0, 1))
            print(json.dumps({"overlap": overlap, "no_wait_s": no_wait, "waiting_s": waiting}))


if __name__ == "__main__":
    main()
