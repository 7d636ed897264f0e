"""Plays any environment that has Gym's `reset` and `step` over text."""

import json
import random
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxagents.config.functions import resolve
from jaxagents.environments.scoring import brings_tasks, package, seeds_of
from jaxagents.rollout.team import Team
from jaxagents.support.describe import describe
from jaxagents.support.threads import queueing
from jaxagents.types.errors import Outage, UserError, unknown
from jaxagents.types.tree import Reply, Task

_GLOBAL_GENERATORS = threading.Lock()


@dataclass(frozen=True)
class Moment:
    """Holds where a game stands after a reset or a step.

    Attributes:
        text: What the next player sees.
        reward: What the last step earned.
        is_over: Whether the game has ended.
        role: Who plays next.
        outcomes: What each side earned, in a game that pays only at its end.
    """

    text: str
    reward: float | None = None
    is_over: bool = False
    role: str = "player"
    outcomes: Mapping[str, float] = field(default_factory=dict)


def _as_text(observation: Any) -> str:
    return observation if isinstance(observation, str) else describe(observation)


class _Gym:
    """Reads Gym's results as moments. The classes below it do the same for other packages."""

    has_history = False
    """This says whether an observation already holds all the turns before it."""

    def __init__(self, name: str, arguments: Mapping[str, Any], players: int) -> None:
        self.env, self._players = self.make(name, arguments), players

    def make(self, name: str, arguments: Mapping[str, Any]) -> Any:
        return resolve("team_options.name", name)(**arguments)

    def reset(self, seed: int) -> Moment:
        result = self.env.reset(seed=seed)
        return Moment(self.text(*result) if isinstance(result, tuple) else _as_text(result))

    def step(self, action: str) -> Moment:
        observation, reward, *endings, info = self.env.step(action)
        return Moment(self.text(observation, info), float(reward), any(endings))

    def text(self, observation: Any, info: Mapping[str, Any]) -> str:
        return _as_text(observation)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class _Gem(_Gym):
    """Plays an environment of GEM, which puts what it asks for next in `info`."""

    def make(self, name: str, arguments: Mapping[str, Any]) -> Any:
        return package("gem", "gem").make(name, **arguments)

    def text(self, observation: Any, info: Mapping[str, Any]) -> str:
        return "\n".join(filter(None, (info.get("prefix"), observation, info.get("suffix"))))


class _TextArena(_Gym):
    """Plays a game of TextArena, which has several sides and pays them at its end."""

    has_history = True

    def make(self, name: str, arguments: Mapping[str, Any]) -> Any:
        return package("textarena", "textarena").make(name, **arguments)

    def reset(self, seed: int) -> Moment:
        self.env.reset(num_players=self._players, seed=seed)
        return self._next()

    def step(self, action: str) -> Moment:
        is_over, _ = self.env.step(action)
        if not is_over:
            return self._next()
        rewards, _ = self.env.close()
        return Moment("", is_over=True, outcomes={f"player{n}": r for n, r in rewards.items()})

    def _next(self) -> Moment:
        player, observation = self.env.get_observation()
        return Moment(_as_text(observation), role=f"player{player}")

    def close(self) -> None:
        pass  # Its `close` only reads the rewards.


class _OpenEnv(_Gym):
    """Plays on an OpenEnv server. An action is a JSON object, or the text of its one field."""

    def make(self, name: str, arguments: Mapping[str, Any]) -> Any:
        import httpx

        client = package("openenv", "openenv").GenericEnvClient(base_url=name, **arguments)
        self._schema = httpx.get(f"{name.rstrip('/')}/schema").raise_for_status().json()["action"]
        return client.sync().connect()

    def reset(self, seed: int) -> Moment:
        try:
            observation = self.env.reset(seed=seed).observation
        except RuntimeError as error:  # Such as a server with no room for another session.
            raise Outage(str(error)) from error
        return Moment(f"{describe(observation)}\nAn action has this form: {describe(self._schema)}")

    def step(self, action: str) -> Moment:
        required = self._schema.get("required", ())
        is_plain = len(required) == 1 and not action.startswith("{")
        result = self.env.step({required[0]: action} if is_plain else json.loads(action))
        return Moment(describe(result.observation), result.reward or 0.0, result.done)


_KINDS = {"gym": _Gym, "gem": _Gem, "textarena": _TextArena, "openenv": _OpenEnv}


class Game:
    """Holds one game, with random generators of its own.

    Many environments draw from Python's or NumPy's global generator. Those are swapped for this
    game's while it runs, or games would take each other's draws and a fork could not repeat one.
    """

    def __init__(self, kind: str, name: str, arguments: Mapping, players: int, seed: int) -> None:
        self._seed, self._is_local = seed, kind != "openenv"
        self._states = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()
        with self._own_generators():
            try:
                self._game = _KINDS[kind](name, arguments, players)
            except (TypeError, ValueError, ImportError) as error:
                raise UserError(f"Cannot make the environment {name}: {error}") from error

    def reset(self) -> Moment:
        """Begins the game."""
        with self._own_generators():
            return self._game.reset(self._seed)

    def step(self, action: str) -> Moment:
        """Makes a move."""
        with self._own_generators():
            return self._game.step(action)

    def close(self) -> None:
        """Ends the game."""
        self._game.close()

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        if not self._is_local:
            yield
            return
        with queueing():
            _GLOBAL_GENERATORS.acquire()
        theirs = _swap_generators(self._states)
        try:
            yield
        finally:
            self._states = _swap_generators(theirs)
            _GLOBAL_GENERATORS.release()


def _swap_generators(states: tuple) -> tuple:
    """Gives the global generators these states, and returns those that they had."""
    before = random.getstate(), np.random.get_state()
    random.setstate(states[0])
    np.random.set_state(states[1])
    return before


def _tasks(split: str, *, kind: str, name: str, size: int, **_: Any) -> list[Task]:
    if kind not in _KINDS:
        raise unknown("kind of game", kind, _KINDS)
    return [Task(f"game {n}", id=str(n), info={"seed": n}) for n in seeds_of(split, size)]


@brings_tasks(_tasks)
async def game_team(
    team: Team,
    task: Task,
    *,
    kind: str = "gym",
    name: str = "",
    arguments: Mapping[str, Any] | None = None,
    players: int = 1,
    turns: int = 50,
    size: int = 10_000,
) -> Reply | None:
    """Lets the role `player` play one game, and reports each step's reward and their sum.

    Args:
        team: As for any team.
        task: Its `info` has the game's seed.
        kind: `gym`, `gem`, `textarena` or `openenv`.
        name: The environment's id, its address, or for `gym` the function that makes it.
        arguments: The keyword arguments that it is made with.
        players: How many sides a TextArena game has.
        turns: The most moves. A game that is cut short keeps what it has earned.
        size: How many seeds there are to train on.
    """
    game = team.env(Game, kind, name, arguments or {}, players, task.info["seed"])
    moment, reply = await game.reset(), None
    messages: list[dict[str, Any]] = []
    team.reward(0.0)
    for _ in range(turns):
        earlier = [] if _KINDS[kind].has_history else messages
        messages = [*earlier, {"role": "user", "content": moment.text}]
        reply = await team.ask(moment.role, messages)
        messages.append({"role": "assistant", "content": reply})
        moment = await game.step(reply.text)
        if moment.reward is not None:
            team.reward(moment.reward, reply=reply)
            team.reward(moment.reward)
        for role, outcome in moment.outcomes.items():
            team.reward(outcome, role=role)
            team.reward(outcome / len(moment.outcomes))
        if moment.is_over:
            break
    return reply
