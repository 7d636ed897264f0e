"""Trains a handoff in the OpenAI Agents SDK, with no change to the agents.

jaxagents train examples/agents/handoff.py --workdir runs/handoff
"""

from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, RunConfig, Runner
from openai import AsyncOpenAI

import jaxagents as ja


async def help_desk(client, message):
    """Returns the desk that got the message, and its reply. An agent's model name is its role."""

    def agent(name, instructions, **more):
        model = OpenAIChatCompletionsModel(name, client)
        return Agent(name=name, instructions=instructions, model=model, **more)

    triage = agent(
        "triage",
        "Pass the customer to the right desk.",
        handoffs=[agent("billing", "You handle payments."), agent("repairs", "You mend faults.")],
        model_settings=ModelSettings(tool_choice="required"),
    )
    result = await Runner.run(triage, message, run_config=RunConfig(tracing_disabled=True))
    return result.last_agent.name, result.final_output


async def team(team, task):
    """Runs the agents with their client pointed at the gateway, which samples from the policy."""
    gateway = await team.gateway()
    async with AsyncOpenAI(base_url=gateway.base_url, api_key=gateway.api_key) as client:
        return await help_desk(client, task.question)


def right_desk_and_brief(episode, task):
    """Pays 1 if the right desk replied, less a little for each character of its reply."""
    desk, reply = episode.result
    return (desk in task.answers) - len(reply) / 500


MESSAGES = {
    "billing": ["I was charged twice.", "Where is my refund?", "My card was declined."],
    "repairs": ["The screen is cracked.", "It will not turn on.", "The fan rattles."],
}


def get_config():
    """Returns the recipe's settings, which override the defaults."""
    return {
        "team": team,
        "reward": right_desk_and_brief,
        "data.train": [ja.Task(text, desk) for desk, texts in MESSAGES.items() for text in texts],
        "role": {"max_prompt_tokens": 384, "max_tokens": 40},
        "rollout.tasks": 4,
        "steps": 10,
    }
