"""Trains a LangGraph graph with two parallel nodes, with no change to the graph.

jaxagents train examples/agents/graph.py --workdir runs/graph
"""

from typing import TypedDict

from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, StateGraph

import jaxagents as ja


class Review(TypedDict, total=False):
    """Holds the graph's state: the plan to review, and what each node says of it."""

    plan: str
    pro: str
    con: str
    verdict: str


def review_graph(base_url, api_key):
    """Returns the compiled graph. Each node's model name is its role."""

    def node(model, key, prompt):
        async def run(state):
            chat = ChatOpenAI(model=model, base_url=base_url, api_key=api_key)
            return {key: (await chat.ainvoke(prompt.format(**state))).content}

        return run

    graph = StateGraph(Review)
    graph.add_node("fan", node("fan", "pro", "Give one reason to {plan}."))
    graph.add_node("sceptic", node("sceptic", "con", "Give one reason not to {plan}."))
    graph.add_node("chair", node("chair", "verdict", "For: {pro}\nAgainst: {con}\nDecide briefly."))
    graph.add_edge(START, "fan").add_edge(START, "sceptic")
    return graph.add_edge(["fan", "sceptic"], "chair").add_edge("chair", END).compile()


async def team(team, task):
    """Runs the graph with its client pointed at the gateway, which samples from the policy."""
    gateway = await team.gateway()
    graph = review_graph(gateway.base_url, gateway.api_key)
    return (await graph.ainvoke({"plan": task.question}))["verdict"]


def brief_and_on_topic(episode, task):
    """Pays 1 if the verdict has the plan's last word, less a little for each character."""
    return (task.question.split()[-1] in episode.result) - len(episode.result) / 200


def get_config():
    """Returns the recipe's settings, which override the defaults."""
    plans = ("adopt a cat", "buy a bicycle", "learn the piano", "plant a garden")
    return {
        "team": team,
        "reward": brief_and_on_topic,
        "data.train": [ja.Task(plan) for plan in plans],
        "role": {"max_prompt_tokens": 160, "max_tokens": 24},
        "rollout.tasks": 4,
        "steps": 10,
    }
