"""Times whole steps at each lag, with long-tailed tool delays. It prints a JSON line for each.

The delays are scaled so that at lag 0, with `rollout.overlap`, a rollout takes about as long as an
update. Without that setting a run repeats exactly, and each turn waits for its slowest tool.
"""

import asyncio
import json
import time
from statistics import NormalDist, fmean, median

import numpy as np

import jaxagents as ja

TASKS, TURNS, STEPS = 16, 2, 12
_QUANTILES = [NormalDist().inv_cdf((n + 0.5) / TASKS) for n in range(TASKS)]
DELAYS = np.exp(np.array(_QUANTILES) - max(_QUANTILES))
"""The delays are log-normal, and the longest is 1."""


async def slow_team(team: ja.Team, task: ja.Task, *, scale: float = 0.0) -> ja.Reply:
    """Asks one role three times, and waits in a tool before the second and the third."""
    reply = await team.ask("agent", task.question)
    for turn in range(TURNS):
        # Each turn has another straggler.
        await team.use(asyncio.sleep, scale * DELAYS[(task.info["rank"] + 5 * turn) % TASKS])
        reply = await team.ask("agent", task.question, reply)
    return reply


CONFIG = {
    "model.name": "tiny",
    "team": slow_team,
    "reward": lambda episode, task: sum(episode.result.ids) % 7 / 7,
    "data.train": [ja.Task(f"where {'is ' * 2 * n}", info={"rank": n}) for n in range(TASKS)],
    "role": {"max_prompt_tokens": 56, "max_tokens": 4, "ignore_eos": True},
    "rollout.tasks": TASKS,
    "learner": {"epochs": 40, "pack_tokens": [1024]},  # A tiny model's update, drawn out.
    "sampler": {"decode_rows": [64], "prefill_tokens": [512]},
    "steps": 1000,
}


def timed(lag: int, overlap: bool, scale: float) -> dict[str, float]:
    """Returns the seconds of a step and of its phases, when the longest delay is `scale`."""
    settings = {"rollout": {"lag": lag, "overlap": overlap}, "team_options.scale": scale}
    trainer = ja.Trainer.from_recipe(CONFIG, settings)
    for _ in range(3):  # These compile, and fill the pipeline.
        trainer.take_step()
    start = time.perf_counter()
    steps = [trainer.take_step().metrics for _ in range(STEPS)]
    seconds = (time.perf_counter() - start) / STEPS
    trainer.pipeline.cancel()
    phases = {f"{n}_s": median(step[f"time/{n}"] for step in steps) for n in ("rollout", "update")}
    idle = fmean(step["time/learner_idle/rollout"] for step in steps)
    return {"step_s": seconds, **phases, "learner_idle_s": idle}


def main() -> None:
    """Scales the delays to this machine, and then times each lag with and without overlap."""
    quick = timed(0, True, 0.0)
    longest = (DELAYS + np.roll(DELAYS, -5)).max()
    scale = max(quick["update_s"] - quick["rollout_s"], 0) / longest
    base = timed(0, True, scale)
    for lag, overlap in [(0, True), (1, True), (2, True), (0, False), (1, False), (2, False)]:
        seconds = base if (lag, overlap) == (0, True) else timed(lag, overlap, scale)
        ratios = {
            "speedup": base["step_s"] / seconds["step_s"],
            "against_the_longer": seconds["step_s"] / max(base["rollout_s"], base["update_s"]),
        }
        rounded = {name: round(value, 3) for name, value in (seconds | ratios).items()}
        print(json.dumps({"lag": lag, "overlap": overlap, **rounded}), flush=True)


if __name__ == "__main__":
    main()
