"""Takes tasks from reasoning-gym's generators, and scores replies with its scorers."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from jaxagents.environments.scoring import brings_tasks, package, seeds_of
from jaxagents.rollout.team import Team
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Reply, Task


@lru_cache(16)
def _dataset(name: str, arguments: str, first_seed: int, size: int) -> Any:
    library = package("reasoning_gym", "reasoning-gym")
    if name not in library.factory.DATASETS:
        raise unknown("data set of reasoning-gym", name, library.factory.DATASETS)
    try:
        return library.create_dataset(name, seed=first_seed, size=size, **json.loads(arguments))
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(f"reasoning-gym refused the arguments of {name}: {error}") from error


def _tasks(
    split: str, *, name: str, arguments: Mapping[str, Any] | None, size: int, **_: Any
) -> list[Task]:
    seeds = seeds_of(split, size)
    key = (name, json.dumps(arguments or {}), seeds.start, len(seeds))
    return [
        Task(entry["question"], entry["answer"] or (), str(seed), gold={"set": key, "entry": entry})
        for seed, entry in zip(seeds, _dataset(*key), strict=True)
    ]


def _score(answer: str | None, task: Task) -> float:
    return _dataset(*task.gold["set"]).score_answer(answer, task.gold["entry"])


@brings_tasks(_tasks)
async def puzzle_team(
    team: Team,
    task: Task,
    *,
    name: str = "",
    arguments: Mapping[str, Any] | None = None,
    size: int = 2000,
    prompt: str = "default",
) -> Reply:
    """Asks the role `solver` one puzzle, and reports its score by the data set's own scorer.

    Args:
        team: As for any team.
        task: As for any team.
        name: The data set.
        arguments: The keyword arguments of its generator, such as its difficulty.
        size: How many training tasks there are.
        prompt: One of reasoning-gym's system prompts, all of which ask for `<answer>` tags. If it
            is empty there is none, and the whole reply is the answer.
    """
    utils = package("reasoning_gym.utils", "reasoning-gym")
    if prompt and prompt not in utils.SYSTEM_PROMPTS:
        raise unknown("prompt of reasoning-gym", prompt, utils.SYSTEM_PROMPTS)
    messages = [{"role": "user", "content": task.question}]
    if prompt:
        system = "\n\n".join(
            filter(None, [team.system_prompt("solver"), utils.SYSTEM_PROMPTS[prompt]])
        )
        messages.insert(0, {"role": "system", "content": system})
    reply = await team.ask("solver", messages)
    answer = utils.extract_answer(reply.text) if prompt else reply.text
    team.reward(await team.use(_score, answer, team.sealed_task))
    return reply
