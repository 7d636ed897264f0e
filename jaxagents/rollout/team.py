"""Defines `Team`, through which a team's function calls models, tools and environments."""

import inspect
from collections.abc import Callable, Coroutine, Hashable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, overload

from jaxagents.rollout import tools
from jaxagents.rollout.agent.history import SUMMARY_REQUEST
from jaxagents.rollout.agent.loop import Agent
from jaxagents.rollout.agent.offering import subagent, toolset_of
from jaxagents.rollout.agent.toolset import AgentTool, Toolset
from jaxagents.rollout.asking import Options
from jaxagents.rollout.replay import Use
from jaxagents.rollout.reporting import SealedTask, add_reward, unsealed
from jaxagents.rollout.scope import EpisodeState
from jaxagents.rollout.state.environment import Environment
from jaxagents.rollout.state.mcp import open_mcp
from jaxagents.rollout.state.missed_state import ToolState
from jaxagents.rollout.state.workspace import Workspace
from jaxagents.support.describe import describe, name_of
from jaxagents.support.threads import kind_of
from jaxagents.tools.function_calling import Tool
from jaxagents.tools.shell import Files, ShellLimits
from jaxagents.types.errors import ActionError, UserError, unknown
from jaxagents.types.tree import Passage, Reply, Task

if TYPE_CHECKING:
    from jaxagents.rollout.gateway.session import Gateway


class Team:
    """A Team is the handle through which a team's function reaches its roles and its tools.

    The library makes one for each episode, and calls `await function(team, task)`. The function may
    return any value, which the reward gets as `episode.result`.

    `ask` samples a role, and `gather` runs work in parallel. `search`, `use` and `call` run tools,
    and `agent` is a whole tool loop. `env`, `workspace` and `mcp` open things that have state.
    `gateway` connects an agent that uses OpenAI's client.

    To fork an episode, the library runs the function again and serves it the earlier results. So
    the function must be deterministic, given its replies and its tools' results.

    Example:
        async def research(team, task):
            query = await team.ask("rewriter", "Write a search query for: ", task.question)
            passages = await team.search(query.text, k=3)
            return await team.ask("answerer", jaxagents.trimmable(passages), task.question)

        jaxagents.train({"team": research, "data.train": "hotpot.jsonl"}, "runs/research")
    """

    def __init__(self, state: EpisodeState, task: Task, whole_task: Task | None = None) -> None:
        self._state, self._task, self._whole_task = state, task, whole_task or task

    @property
    def sealed_task(self) -> SealedTask:
        """Returns a stand-in for the task with its gold, for an environment that scores itself.

        As an argument of `env` or `use` it arrives as the whole `Task`. Nothing else can open it.

        Example:
            grader = team.env(Grader, team.sealed_task)
            team.reward(await grader.score(reply.text))
        """
        return SealedTask()

    def reward(self, value: float, *, reply: Reply | None = None, role: str | None = None) -> None:
        """Adds to the reward that the team reports, which is `episode.reported`.

        By default it adds to the outcome. With a `reply`, it adds to that call's local reward
        `step`, and with a `role`, to that role's outcome in a game. To train on it, set the
        config's `reward` to `jaxagents.environments.scoring:reported_reward`.
        """
        add_reward(self._state.episode, value, reply, role)

    @property
    def tools(self) -> Mapping[str, Tool]:
        """Returns the config's `tools` by name. Each has a `description` to put in a prompt."""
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
            choices: Strings that the reply must be chosen from. See `Reply.picked`.
            pick: How many different ones of `choices` the reply names.
            max_tokens: A limit below the role's own.
            n: If given, that many candidates come back as a list.
            after: The replies that this call depends on. By default it depends on all that came
                before it in the team's function, or in its child of a `gather`.
            temperature: A temperature in place of the role's own.
            tools: Tools in OpenAI's form. What the model calls is in `Reply.tool_calls`.
            tool_choice: `auto`, `none`, `required`, or the one tool that must be called.
            schema: A JSON schema or a pydantic model, which `Reply.text` then follows.

        Raises:
            ActionError: The prompt or the choices do not fit the role's limits, or the episode has
                gone past `rollout.max_calls`.

        Example:
            verdict = await team.ask("judge", "Is this right? ", draft, choices=["yes", "no"])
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
        """Returns `tool(*args, **kwargs)`. The tool may block or be async, and has a deadline.

        Branches that share this use get its result without running it, so a tool must be pure, or
        take state and return state. What keeps state belongs in `env`.

        In training and evaluation, a call is tried again after an outage: a network's error, a
        missed deadline or an `Outage`. Any other error is the policy's mistake, and can be caught
        by its own type or as `ActionError`.

        Example:
            value = await team.use(ast.literal_eval, reply.text)
        """
        may_be_served = self._state.config.is_scored
        tool_state = ToolState(tool, (args, kwargs), self._state) if may_be_served else None
        return await self._use(tool, args, kwargs, kind_of(tool), tool_state)

    async def _use(
        self,
        tool: Callable[..., Any],
        args: tuple,
        kwargs: dict,
        service: Hashable,
        tool_state: ToolState | None = None,
    ) -> Any:
        """Runs a tool or has it served. The outages of one `service` are judged together."""
        state = self._state
        scope, place = state.next_place(is_tool=True)
        opened = unsealed(args, kwargs, self._whole_task)
        attempt = partial(tools.run_tool, tool, *opened, state.config.tool_timeout)

        async def run() -> Any:
            result = None
            try:
                # If the tool is the agent, a second try would add its model calls twice.
                result = await state.replay.with_retries(
                    service, attempt, may_repeat=lambda _: not use.asked_roles
                )
                return result
            finally:
                if tool_state:
                    tool_state.note_changes(result)

        arguments = describe([args, kwargs])
        secrets = tools.secret_arguments(tool, arguments, self._task, state.episode)
        use = Use(name_of(tool), arguments, run, secrets, tool_state)
        return await state.use(scope, place, use)

    async def call(self, name: str, arguments: str | Reply) -> Any:
        """Uses one of `tools` with the arguments that a model wrote, and returns its result.

        `arguments` is a JSON object, or plain text if the tool takes just one string. An unknown
        name or bad arguments raise `ActionError`.

        Example:
            code = await team.ask("coder", team.tools["python"].description, task.question)
            output = await team.call("python", code)
        """
        if name not in self.tools:
            raise ActionError(f"there is no tool {name[:40]!r}")
        return await self._run_tool(self.tools[name], self.tools[name].parse(str(arguments)))

    async def _run_tool(self, tool: Tool, arguments: dict[str, Any]) -> Any:
        injected = {key: {"team": self, "task": self._task}[key] for key in tool.injected}
        function = partial(tool.function, **injected)
        if "team" in injected:
            return await self._state.without_deadline(function, **arguments)
        return await self.use(function, **arguments)

    async def agent(
        self,
        role: str,
        *prompt: Any,
        tools: Any = (),
        turns: int = 20,
        context: str = "fail",
        summariser: str | None = None,
        summary_request: str = SUMMARY_REQUEST,
    ) -> Reply:
        """Lets a role call tools until it replies without one, and returns its last reply.

        A reply's calls run together, except that those on one environment keep their order. A
        tool's error goes back to the model. All the loop's calls have one `Call.scope`.

        Args:
            role: Any name, as in `ask`.
            *prompt: Its task, as in `ask`.
            tools: A list of typed functions, workspaces, MCP tools, methods of an `env`, and
                `subagent`s. A string is one of the config's `tools`, or else a role to delegate to.
            turns: The most replies. The last one's tools still run, and the episode goes on.
            context: What happens when the prompt outgrows the role's `max_prompt_tokens`. `fail`
                raises `ActionError`, `drop` forgets the older half of the turns, and `summarise`
                replaces all but the latest turn by a summary.
            summariser: The role that writes a summary. By default it is `role`.
            summary_request: The words that ask for one.

        Example:
            shell = team.workspace({"main.py": task.info["code"]})
            reply = await team.agent("coder", task.question, tools=[shell], context="summarise")
        """
        toolset = toolset_of(tools, self._state, self._run_tool)
        agent = Agent(self._state, role, toolset, turns, context, summariser, summary_request)
        return await agent.run(prompt)

    def subagent(
        self, role: str, description: str = "", *, tools: Any = (), **options: Any
    ) -> AgentTool:
        """Returns a tool that runs `role` as an agent, on a task that its caller writes.

        The tool has the role's name, and `description` tells its caller what it is for. `tools` and
        the other options are those of `agent`.

        Example:
            worker = team.subagent("worker", "Looks up one fact.", tools=[look_up], turns=4)
            reply = await team.agent("orchestrator", task.question, tools=[worker])
        """
        toolset = toolset_of(tools, self._state, self._run_tool)
        return subagent(Agent(self._state, role, toolset, **options), description)

    async def search(self, queries: str | Sequence[str], k: int = 3) -> list[Passage]:
        """Returns the top `k` passages of each query from the run's corpus, in one list.

        Every query's best hit comes first, then every second best, and so on. No passage repeats.
        """
        corpus = self._state.config.open_search()
        if corpus is None:
            raise UserError(
                "The team searches, but its data has no paragraphs. Set data.corpus."
                " (Training never searches a held-out set's paragraphs.)"
            )

        @tools.tool(outages=Exception)  # No query is to blame for a failing index.
        async def search(queries: list[str], k: int) -> list[Passage]:
            rankings = await corpus(queries, k) if queries else []
            ranked = (hits[rank] for rank in range(k) for hits in rankings if rank < len(hits))
            return list(dict.fromkeys(ranked))

        texts = list(map(str, [queries] if isinstance(queries, str | Reply) else queries))
        # A search for nothing never reaches the index, so it must not count as the index's answer.
        return await self._use(search, (texts, k), {}, service=("search", bool(texts)))

    async def gather(self, *children: Coroutine) -> list[Any]:
        """Runs coroutines in parallel and returns their results. Use it for `asyncio.gather`.

        Each child numbers its calls by itself, so their seeds do not depend on which runs first.

        Example:
            pro, con = await team.gather(team.ask("pro", claim), team.ask("con", claim))
        """
        if not all(map(inspect.iscoroutine, children)):
            raise UserError("team.gather takes coroutines, as in team.gather(*[f(x) for x in xs]).")
        return await self._state.gather(children)

    def env(self, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Opens `factory(*args, **kwargs)` as an environment with state. Await its method calls.

        On a fork, each branch gets an object of its own, which catches up by repeating the earlier
        calls, or by `restore(snapshot)` if it has `snapshot` and `restore`. A snapshot is taken
        only at a fork. The object's `close`, if it has one, is called when it is no longer needed.

        Example:
            game = team.env(Chess, seed=task.info["seed"])
            board = await game.play(move.text)
        """
        args, kwargs = unsealed(args, kwargs, self._whole_task)
        return Environment(self._state, partial(factory, *args, **kwargs), self._task)

    def workspace(
        self,
        files: str | PathLike | Files | None = None,
        *,
        root: str | PathLike | None = None,
        **limits: Any,
    ) -> Workspace:
        """Opens a folder with an isolated shell, which lasts until the episode has been scored.

        Args:
            files: What it starts with: a folder to copy, or a dict of paths and their texts.
            root: An unpacked root file system, whose programs it gets in place of this machine's.
            **limits: `seconds` for a command (60), `output_bytes` that are kept of its output
                (16,000), `disk_megabytes` (1,024), `megabytes` of address space for a process
                (4,096) and `processes` (256).

        Example:
            shell = team.workspace({"notes.txt": "milk"})
            result = await shell.run("wc -c notes.txt")
            print(result.output, result.status)
        """
        for name in limits.keys() - vars(ShellLimits()).keys():
            raise unknown("limit of a workspace", name, vars(ShellLimits()))
        start = {} if files is None else files
        workspace = Workspace(self._state, self._task, start, root, ShellLimits(**limits))
        self._state.episode.workspaces.append(workspace)
        return workspace

    async def mcp(self, server: Any, *, state: str | None = None) -> Toolset:
        """Opens an MCP server for this episode, and returns its tools for `agent` or `ask`.

        Args:
            server: A command as a list or a string, an HTTP address, or a dict as in an
                `mcpServers` file: `command`, `args`, `env` and `cwd`, or `url` and `headers`.
            state: Where the server keeps what its tools change. With `session`, the default for a
                command, each branch has its own connection and repeats the earlier calls. With
                `none` it repeats nothing. With `shared`, the default for an address, the run stops
                at a fork that follows a call which is not marked read-only.

        Example:
            tools = await team.mcp(["python", "notes_server.py"])
            reply = await team.agent("assistant", task.question, tools=tools)
        """
        return await open_mcp(self._state, self._task, server, state)

    async def gateway(
        self, *, models: Mapping[str, str] | None = None, host: str = "127.0.0.1", port: int = 0
    ) -> "Gateway":
        """Returns a `base_url` and an `api_key` at which OpenAI's and Anthropic's clients reach us.

        A request's `model` is the role, unless it is sent to `gateway.url_of(role)`. The key works
        only until this episode ends.

        Args:
            models: Maps a client's own model names to roles. `*` stands for any other name.
            host: Where to listen. For agents on other machines or in containers, give an address
                that they can reach, or `0.0.0.0` for all of this machine's.
            port: The port to listen on. By default it is a free one.

        Example:
            gateway = await team.gateway()
            client = openai.AsyncOpenAI(base_url=gateway.base_url, api_key=gateway.api_key)
        """
        from jaxagents.rollout.gateway.session import Session

        state = self._state
        if state.is_judge:
            raise UserError("A reward asks its judges with team.ask, and has no gateway.")
        state.session = state.session or Session(state)
        return state.session.gateway(models or {}, host, port)
