"""Lists the workloads that suit a CPU. All train every weight of SmolLM2, with a KL term."""

import random
from dataclasses import dataclass
from typing import Any

from jaxagents.rollout.team import Team
from jaxagents.types.tree import Episode, Reply, Task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KL = 0.04
LEARNING_RATE = 1e-6

# Each is one token for MODEL, so a prompt has as many tokens as words.
_WORDS = (
    *("the", "of", "and", "in", "to", "was", "is", "for", "on", "as", "by"),
    *("with", "he", "that", "at", "from", "his", "it", "an", "were", "are", "which"),
)


async def continuation(team: Team, task: Task) -> Reply:
    """Asks one role for one reply to the task's question."""
    return await team.ask("policy", task.question)


def length_reward(episode: Episode, task: Task) -> float:
    """Returns the result's length, which varies within a group, so that no group is flat."""
    return float(len(str(episode.result)))


def noisy_reward(episode: Episode, task: Task) -> float:
    """Returns a random number that the result seeds, for replies whose lengths are all alike."""
    return random.Random(str(episode.result)).expovariate(3)


_COMMON = {
    "model": {"name": MODEL, "dtype": "float32"},
    "reward": length_reward,
    "loss": {"kl": KL, "drop_flat": False},
    "optimizer.learning_rate": LEARNING_RATE,
    "steps": 4,
}


@dataclass(frozen=True)
class SingleRole:
    """Describes GRPO on raw prompts, with replies of a fixed length, as other trainers can run."""

    prompt_tokens: int
    new_tokens: int
    questions: int = 2
    group: int = 8

    def prompts(self, count: int) -> list[str]:
        """Returns so many seeded prompts, each of `prompt_tokens` tokens."""
        rng = random.Random(0)
        return [" ".join(rng.choices(_WORDS, k=self.prompt_tokens)) for _ in range(count)]

    def config(self) -> dict[str, Any]:
        """Returns the workload's recipe."""
        return {
            **_COMMON,
            "team": continuation,
            "role": {
                "chat": False,
                "ignore_eos": True,
                "max_prompt_tokens": self.prompt_tokens,
                "max_tokens": self.new_tokens,
            },
            "rollout.tasks": self.questions,
            "branching.group": self.group,
        }


SINGLE_ROLE = {"rag": SingleRole(384, 32), "reason": SingleRole(64, 128)}

TEAM = {
    **_COMMON,
    "team": "jaxagents.teams.search:search_team",
    "team_options": {
        "prompts": "guided",
        "queries": 1,
        "expand": True,
        "hits": 4,
        "pick": 2,
        "passage_tokens": 64,
    },
    "role": {"max_prompt_tokens": 320, "max_tokens": 32},
    "roles.reranker.max_tokens": 96,
    "credit.rule": "backward",
    "rollout.tasks": 3,
    "data.train": "hf:hotpotqa/hotpot_qa/distractor:validation",
    # Every path takes the same step again and again, and so does the same work.
    "optimizer.learning_rate": 0.0,
    "steps": 2,
}
