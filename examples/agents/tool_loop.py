"""A plain `openai` tool loop, trained as it is.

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
    return str(10 + zlib.crc32(f"{fact} {item.lower().strip()}".encode()) % 90)


async def shop_assistant(client, model, question):
    """The agent. It knows nothing of training."""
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
    gateway = await team.gateway()
    async with AsyncOpenAI(base_url=gateway.base_url, api_key=gateway.api_key) as client:
        return await shop_assistant(client, "assistant", task.question)


def says_the_number(episode, task):
    return re.findall(r"\d+", episode.result or "")[:1] == list(task.answers)


def tasks(items):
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
