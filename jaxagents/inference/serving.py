"""Puts a trained team behind OpenAI's chat completions. All requests decode together."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from starlette.exceptions import HTTPException

from jaxagents.inference.trained import TrainedTeam
from jaxagents.rollout.asking import Options
from jaxagents.rollout.branching import Plan
from jaxagents.rollout.episode import run_episode
from jaxagents.rollout.gateway.conversation import count_tokens
from jaxagents.rollout.gateway.request import Answer, ChatRequest
from jaxagents.rollout.gateway.server import Caller
from jaxagents.rollout.replay import Replay
from jaxagents.rollout.scheduler import Idleness, Scheduler
from jaxagents.rollout.scope import CURRENT, EpisodeState, Scope
from jaxagents.runs.logs.reader import called_roles
from jaxagents.support.files import read_lines
from jaxagents.support.progress import say
from jaxagents.support.threads import Job, on_shared_loop
from jaxagents.text.prompts import text_of
from jaxagents.text.rendering import Renderer
from jaxagents.types.errors import ActionError, BadParameter, Outage, UserError
from jaxagents.types.tree import Reply, Task

TEAM = "team"


class Service:
    """Answers the requests of `serve`, to the whole team or to one of its roles.

    Attributes:
        job: Samples until it is cancelled.
    """

    def __init__(self, team: TrainedTeam) -> None:
        self._for_roles = team.rollout_config(whole_team=False)
        self._for_team, self._engine = team.rollout_config(), team.engine
        called = called_roles(read_lines(team.folder.metrics)) if team.folder else ()
        self._roles = sorted({*team.config.roles, *team.config.branching.roles, *called} - {TEAM})
        self._numbers = itertools.count()
        self._ready = asyncio.Event()
        self.job = Job(self._sample_for_ever())

    def models(self) -> Sequence[str]:
        """Returns the names that a request may give as its `model`."""
        return [TEAM, *self._roles]

    async def answer(self, request: ChatRequest, caller: Caller) -> Answer:
        """Returns the team's or a role's answer to one request."""
        if request.model not in self.models():
            raise HTTPException(
                404, f"There is no model {request.model!r}. Use one of {self.models()}."
            )
        return await on_shared_loop(self._answer(request))

    async def _sample_for_ever(self) -> None:
        async def stay() -> None:
            self._scheduler.detach()
            await asyncio.Event().wait()

        while True:
            self._engine.reset()
            self._scheduler = Scheduler(self._engine, True, Idleness(), alone=False)
            self._scheduler.start(stay())
            self._ready.set()
            try:
                await self._scheduler.run()
            except Exception as error:
                say(f"The requests under way were lost: {error}")

    async def _answer(self, request: ChatRequest) -> Answer:
        await self._ready.wait()
        scheduler, number = self._scheduler, next(self._numbers)
        result: asyncio.Future[Answer | Exception] = asyncio.get_running_loop().create_future()
        run = _run_team if request.model == TEAM else _ask_role
        config = self._for_team if request.model == TEAM else self._for_roles
        key = ("serve", number) if request.seed is None else ("seed", request.seed)
        replay = Replay(scheduler, config, cache(Renderer), Plan(), key, number)

        async def work() -> None:
            scheduler.detach()  # No caller waits for another's team.
            outcome: Any = HTTPException(500, "The sampler was restarted.")
            try:
                outcome = await run(EpisodeState(config, replay, frozenset()), request)
            except asyncio.CancelledError:  # The scheduler would take that for a team's fault.
                replay.abandon()
            except (UserError, ActionError, Outage, HTTPException) as error:
                outcome = error
            except Exception as error:
                say(f"The team raised {error!r}")
                outcome = HTTPException(500, f"The team raised {type(error).__name__}.")
            finally:
                scheduler.spawn(replay.close())
                if not result.done():
                    result.set_result(outcome)

        task = scheduler.start(work())
        try:
            outcome = await result
        except asyncio.CancelledError:  # The caller has left.
            asyncio.get_running_loop().call_soon(task.cancel)  # By then the task has begun.
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


async def _ask_role(state: EpisodeState, asked: ChatRequest) -> Answer:
    CURRENT.set(Scope())
    if not asked.n:
        return count_tokens(state, asked)
    request = state.request(asked.model, asked.messages, asked.options)
    await state.gather([state.ask(request, None) for _ in range(asked.n)])
    calls = sorted(state.episode.calls, key=lambda call: call.place)
    return Answer.of(asked, calls, state.config.vocabulary(asked.model))


async def _run_team(state: EpisodeState, asked: ChatRequest) -> Answer:
    """Runs the team on the last message. It may read all the messages in its task's `info`."""
    # Anthropic's client must send a `max_tokens`. The team's roles keep their own limits.
    options = replace(asked.options, parallel_tool_calls=True, max_tokens=None)
    for name, value in vars(options).items():
        if value not in (getattr(Options, name), [], {}, "auto"):
            raise BadParameter(
                name.replace("schema", "response_format"), "applies to a role, not to the team"
            )
    last = asked.messages[-1]
    if asked.n != 1 or asked.wants_tokens:
        raise BadParameter("model", "must be a role, for `n`, `logprobs` or a count of tokens")
    if last.get("role") != "user" or not (question := text_of(last.get("content"))).strip():
        raise BadParameter("messages", "must end in the user's question")
    episode = await run_episode(state, Task(question, info={"messages": asked.messages}))
    if episode.status != "done":
        status = 503 if episode.status == "excluded" else 422
        raise HTTPException(status, f"The team did not finish: {episode.error}")
    calls = episode.calls
    counts = sum(len(call.prompt) for call in calls), sum(len(call.reply.ids) for call in calls)
    return Answer([Reply(str(episode.result))], *counts)
