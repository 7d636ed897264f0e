"""The handle through which a team's function calls models, tools and environments."""

import inspect
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, overload

from jaxagents.rollout import tools
from jaxagents.rollout.asking import Options
from jaxagents.rollout.credentials import secret_arguments
from jaxagents.rollout.environment import Environment
from jaxagents.rollout.replay import Use
from jaxagents.rollout.scope import EpisodeState
from jaxagents.rollout.tool_state import ToolState
from jaxagents.rollout.toolbox import Tool
from jaxagents.rollout.tools import describe, name_of, run_tool
from jaxagents.support.threads import kind_of
from jaxagents.types.errors import ActionError, UserError
from jaxagents.types.tree import Passage, Reply, Task

if TYPE_CHECKING:
    from jaxagents.rollout.gateway.session import Gateway


class Team:
    """The first argument of a team's function. The library makes it."""

    def __init__(self, state: EpisodeState, task: Task) -> None:
        self._state, self._task = state, task

    @property
    def tools(self) -> Mapping[str, Tool]:
        """The config's `tools` by name, each with a `description` for a prompt."""
        return self._state.config.tools

    def system_prompt(self, role: str) -> str:
        """Returns the role's `system` setting, which opens a prompt that has no system message."""
        return self._state.config.role(role).system

    @overload
    async def ask(self, role: str, *prompt: Any, n: int, **options: Any) -> list[Reply]: ...

    @overload
    async def ask(self, role: str, *prompt: Any, **options: Any) -> Reply: ...

    async def ask(  # type: ignore[misc]
        self,
        role: str,
        *prompt: Any,
        stop: str | Sequence[str] = (),
        prefix: str = "",
        choices: Sequence[str] | None = None,
        pick: int = 1,
        max_tokens: int | None = None,
        n: int | None = None,
        after: Sequence[Reply] | None = None,
        temperature: float | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: Any = None,
        schema: Any = None,
    ) -> Reply | list[Reply]:
        """Samples a reply from a role.

        Args:
            role: Any name. The config's `roles` section may give it settings.
            *prompt: Text, earlier replies and `trimmable(...)` material, joined as they are into
                one user message; or chat messages, whose content may be such parts.
            stop: Strings that end the reply.
            prefix: Text that the reply goes on from. It carries no loss.
            choices: If given, the reply is `pick` different ones of these; see `Reply.picked`.
            max_tokens: A limit below the role's own.
            n: If given, that many candidates come back as a list.
            after: The replies that this call depends on. By default it depends on all that came
                before it in its scope.
            temperature: In place of the role's own.
            tools: In OpenAI's form. What the model calls is in `Reply.tool_calls`.
            tool_choice: `auto`, `none`, `required`, or the one tool that must be called.
            schema: A JSON schema or a pydantic model, which `Reply.text` then follows.
        """
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        options = Options(
            stops, prefix, choices, pick, max_tokens, temperature, tools, tool_choice, schema
        )
        request = self._state.request(role, prompt, options)
        if n is None:
            return await self._state.ask(request, after)
        return await self.gather(*(self._state.ask(request, after) for _ in range(n)))

    async def use(self, tool: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a blocking or async function under a deadline.

        Branches that share this use get its result without running it, so a tool must be pure, or
        take state and return state. What keeps state belongs in `env`.

        In training and evaluation, a call is tried again after an outage: a network's error, a
        missed deadline or an `Outage`. Any other error is the policy's mistake, and can be caught
        by its own type or as `ActionError`.
        """
        is_served = self._state.config.is_scored
        reach = ToolState(tool, (args, kwargs), self._state) if is_served else None
        return await self._use(tool, args, kwargs, kind_of(tool), reach)

    async def _use(
        self,
        tool: Callable[..., Any],
        args: tuple,
        kwargs: dict,
        service: Hashable,
        reach: ToolState | None = None,
    ) -> Any:
        state = self._state
        scope, place = state.next_place(shared=False)
        once = partial(run_tool, tool, args, kwargs, state.config.tool_timeout)

        async def run() -> Any:
            result = None
            try:
                # Made again, a tool that is the agent would add its model calls twice.
                result = await state.replay.with_retries(
                    service, once, lambda _: not use.asked_roles
                )
                return result
            finally:
                if reach:
                    reach.note_changes(result)

        use = Use(name_of(tool), describe([args, kwargs]), run, reach)
        secrets = secret_arguments(tool, args, kwargs, self._task, state.episode)
        return await state.use(scope, place, use, secrets=secrets)

    async def call(self, name: str, arguments: str | Reply) -> Any:
        """Uses one of `tools` as a model asked: with a JSON object, or the tool's one text.

        An unknown name or bad arguments raise `ActionError`.
        """
        if name not in self.tools:
            raise ActionError(f"there is no tool {name[:40]!r}")
        tool = self.tools[name]
        given = {key: {"team": self, "task": self._task}[key] for key in tool.given}
        function, checked = partial(tool.function, **given), tool.parse(str(arguments))
        if "team" not in given:
            return await self.use(function, **checked)
        return await self._state.without_deadline(function, **checked)

    async def search(self, queries: str | Sequence[str], k: int = 3) -> list[Passage]:
        """The top `k` passages of each query from the run's corpus: best ranks first, each once."""
        corpus = self._state.config.open_search()
        if corpus is None:
            raise UserError(
                "The team searches, but its data has no paragraphs. Set data.corpus."
                " (Training never searches a held-out set's paragraphs.)"
            )

        @tools.tool(outages=Exception)  # No query is to blame for a failing index.
        async def search(queries: list[str], k: int) -> list[Passage]:
            found = await corpus(queries, k) if queries else []
            ranked = (hits[rank] for rank in range(k) for hits in found if rank < len(hits))
            return list(dict.fromkeys(ranked))

        asked = [queries] if isinstance(queries, str | Reply) else queries
        texts = [str(query) for query in asked]
        # A search for nothing never reaches the index, so it must not vouch for it.
        return await self._use(search, (texts, k), {}, service=("search", bool(texts)))

    async def gather(self, *children: Awaitable[Any]) -> list[Any]:
        """Runs coroutines in parallel, each in a scope of its own, and returns their results."""
        if not all(map(inspect.iscoroutine, children)):
            raise UserError("team.gather takes coroutines, as in team.gather(*[f(x) for x in xs]).")
        return await self._state.gather(children)

    def env(self, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Opens `factory(*args, **kwargs)` as a stateful environment. Await its method calls.

        It is rebuilt on a fork, and its `close` is called when the episode ends.
        """
        return Environment(self._state, partial(factory, *args, **kwargs), self._task)

    async def gateway(self) -> "Gateway":
        """An address and a key at which an OpenAI client reaches this episode's roles.

        A request's `model` is the role. The key dies with the episode.
        """
        from jaxagents.rollout.gateway.session import Session

        state = self._state
        if state.aside:
            raise UserError("A reward asks its judges with team.ask, and has no gateway.")
        state.session = state.session or Session(state)
        return state.session.gateway
