"""Trains a new method in one file: best-of-n debate, in which a frozen judge picks and grades.

jaxagents train examples/debate.py --workdir runs/debate
"""

import jaxagents as ja


async def debate(team, task, *, debaters=3):
    """Returns the final answer that the judge picks.

    Each debater first answers alone, then reads the others, and then answers again.
    """
    openings = await team.ask("debater", task.question, n=debaters)
    opening_texts = ja.trimmable([reply.text for reply in openings])
    prompt = [task.question, "\nOthers say:\n", opening_texts, "\nGive your final answer."]
    finals = await team.ask("debater", prompt, n=debaters)

    numbers = [str(n + 1) for n in range(debaters)]
    listing = [
        [f"\n{n}. ", ja.trimmable(reply.text)] for n, reply in zip(numbers, finals, strict=True)
    ]
    verdict = await team.ask("judge", task.question, listing, "\nWhich is best?", choices=numbers)
    return finals[verdict.picked[0]]


def fork_in_a_round(branching, *, late=0.5):
    """Forks the openings, or for a share `late` of the tasks, the final answers."""
    turn = int(branching.rng.random() < late)
    return [ja.Plan((ja.Fork(branching.group, "debater", turn),))]


@ja.needs("judge")
def winner_takes_the_outcome(batch, *, graded=0.5):
    """Credits every reply with its grade, and the judge's pick also with the outcome."""
    credits = {}
    for number, tree in enumerate(batch.trees):
        earned = {}
        for episode in tree.scored:
            for call in episode.calls_of("debater"):
                prize = episode.reward.outcome if call.reply is episode.result else 0
                earned[call] = graded * episode.grades[call] + prize
        advantages = batch.compare(list(earned.values()))
        for (call, reward), advantage in zip(earned.items(), advantages, strict=True):
            credits[call] = ja.Credit(advantage, number, reward)
    return credits


def get_config():
    """Returns the recipe's settings, which override the defaults."""
    return {
        "team": debate,
        "branching": {"rule": fork_in_a_round, "options": {"late": 0.5}, "group": 2},
        "credit.rule": winner_takes_the_outcome,
        "roles.judge": {"weights": "frozen", "temperature": 0.0},
        "role": {"max_prompt_tokens": 320, "max_tokens": 12},
        "data.train": [
            ja.Task(f"What is {a} + {b}? Reply with the number.", a + b)
            for a in range(2, 10)
            for b in range(2, 10)
        ],
        "rollout.tasks": 2,
        "steps": 10,
    }
