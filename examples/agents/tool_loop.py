"""Trains a plain `openai` tool loop, with no change to the loop.

jaxagents train examples/agents/tool_loop.py --workdir runs/tool_loop
"""

import json
import re
import zlib

from openai import AsyncOpenAI

import jaxagents as ja

FACTS = {"price": "What an item costs.", "stock": "How many are left.", "aisle": "Where it is."}
ITEM = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": purpose, "parameters": ITEM}}
    for name, purpose in FACTS.items()
]


def look_up(fact, item):
    """Returns an invented two-digit number, which is always the same for one fact and item."""
    return str(10 + zlib.crc32(f"{fact} {item.lower().strip()}".encode()) % 90)


async def shop_assistant(client, model, question):
    """Calls a tool, and then answers from its result. This agent knows nothing of training."""
    messages = [{"role": "user", "content": question}]
    for tool_choice, limit in (("required", 40), ("none", 12)):
        completion = await client.chat.completions.create(
            model=model, messages=messages, tools=TOOLS, tool_choice=tool_choice, max_tokens=limit
        )
        messages.append(message := completion.choices[0].message)
        for call in message.tool_calls or ():
            result = look_up(call.function.name, json.loads(call.function.arguments)["item"])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


async def team(team, task):
    """Runs the agent with its client pointed at the gateway, which samples from the policy."""
    gateway = await team.gateway()
    async with AsyncOpenAI(base_url=gateway.base_url, api_key=gateway.api_key) as client:
        return await shop_assistant(client, "assistant", task.question)


def says_the_number(episode, task):
    """Pays 1 if the first number in the answer is the right one."""
    return re.findall(r"\d+", episode.result or "")[:1] == list(task.answers)


def tasks(items):
    """Returns three questions about each of the items, which are separated by spaces."""
    questions = {
        "price": "How much does the {} cost?",
        "stock": "How much {} is left in stock?",
        "aisle": "Which aisle has the {}?",
    }
    return [
        ja.Task(question.format(item), look_up(fact, item))
        for item in items.split()
        for fact, question in questions.items()
    ]


TRAINING = "rice milk tea salt soap bread jam oil corn ham paint glue rope wax soup pasta ink fish"
HELD_OUT = "honey flour sugar coffee butter cheese tape wool juice pepper wire chalk cream beef"


def get_config():
    """Returns the recipe's settings, which override the defaults."""
    return {
        "team": team,
        "reward": says_the_number,
        "data": {"train": tasks(TRAINING), "eval": tasks(HELD_OUT)},
        "role": {"max_prompt_tokens": 384, "max_tokens": 40, "temperature": 0.7},
        "rollout.tasks": 6,
        "branching.group": 6,
        "loss": {"kl": 0.0, "drop_flat": True},
        "optimizer.learning_rate": 3e-5,
        "steps": 15,
    }
