import jaxagents as ja


async def slogan_team(team, task):
    draft = await team.ask("writer", "Write a slogan for a ", task.question, ".")
    return await team.ask("editor", "Make this slogan shorter: ", draft, stop="\n")


def short_and_on_topic(episode, task):
    slogan = episode.result.text.lower()
    return (task.question in slogan) - abs(len(slogan.split()) - 5) / 10


config = {
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "team": slogan_team,
    "reward": short_and_on_topic,
    "data.train": [ja.Task(shop) for shop in ("bakery", "library", "gym", "zoo", "cinema")],
    "role.max_tokens": 16,
    "rollout.tasks": 2,
    "steps": 10,
}

if __name__ == "__main__":
    trained = ja.train(config, "runs/slogans")
    print(trained.ask("florist"))
