"""Times a call through the gateway, with 256 episodes at once and an instant engine.

The agents are a few lines on a raw socket, so that a client library's own cost is left out.
"""

import asyncio
import json
import time
from collections import Counter
from functools import partial
from statistics import median
from typing import Any
from urllib.parse import urlsplit

import jaxagents as ja
from jaxagents.assembly.models import find_model
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.runner import Rollout, roll_out
from jaxagents.text.chat import Chat
from jaxagents.text.vocabulary import Vocabulary

EPISODES, TURNS = 256, 8
QUESTION = "where is " * 20
ROUTES = {
    "chat/completions": lambda body: [body["choices"][0]["message"]],
    "responses": lambda body: body["output"],
    "messages": lambda body: [{"role": "assistant", "content": body["content"]}],
}
"""Maps each dialect's route to the messages that a client takes from a response."""


class Instant:
    """Stands in for the sampler, and answers every request at once with eight tokens."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.waiting: list[ja.Request] = []

    def reset(self) -> None:
        """Does nothing, as no request outlasts a rollout."""

    def submit(self, request: ja.Request) -> None:
        """Queues a request."""
        self.waiting.append(request)

    def advance(self) -> list[tuple[ja.Request, ja.Completion]]:
        """Answers all that are queued."""
        batch, self.waiting = self.waiting, []
        return [(r, ja.Completion([20 + r.seed % 9] * 8, [0.0] * 8, [0.0] * 8)) for r in batch]


async def direct(team: ja.Team, task: ja.Task) -> None:
    """Holds the conversation through `team.ask`."""
    messages: list[dict[str, Any]] = []
    for _ in range(TURNS):
        messages.append({"role": "user", "content": QUESTION})
        messages.append({"role": "assistant", "content": await team.ask("agent", messages)})


async def through_the_gateway(route: str, team: ja.Team, task: ja.Task) -> None:
    """Holds the same conversation over HTTP, in the dialect of this route."""
    gateway = await team.gateway()
    messages = []
    url = urlsplit(gateway.base_url)
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    for _ in range(TURNS):
        messages.append({"role": "user", "content": QUESTION})
        body = json.dumps(
            {"model": "agent", "input" if route == "responses" else "messages": messages}
        )
        head = f"Host: {url.netloc}\r\nAuthorization: Bearer {gateway.api_key}\r\n"
        head += f"Content-Length: {len(body)}"
        writer.write(f"POST {url.path}/{route} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().splitlines()
        length = next(int(line.split()[1]) for line in lines if line.startswith("content-length"))
        messages += ROUTES[route](json.loads(await reader.readexactly(length)))
    writer.close()


def milliseconds(team: Any, chat: Chat) -> float:
    """Rolls out all episodes with this team, and returns the milliseconds for each call."""
    rollouts = [Rollout(ja.Task(""), (n,)) for n in range(EPISODES)]
    start = time.perf_counter()
    trees = roll_out(RolloutConfig(team, None, {"": chat}), Instant(), rollouts)  # type: ignore[arg-type]
    assert sum(len(tree.calls) for tree in trees) == EPISODES * TURNS
    return 1e3 * (time.perf_counter() - start) / (EPISODES * TURNS)


if __name__ == "__main__":
    chat = Chat(Vocabulary(find_model("tiny")))
    teams = {route: partial(through_the_gateway, route) for route in ROUTES}
    for name, team in {"team.ask": direct, **teams}.items():
        times = [round(milliseconds(team, chat), 2) for _ in range(3)]
        print(json.dumps({"through": name, "ms_a_call": median(times), "runs": times}))
