"""Takes one episode's steps in an environment, and gives a branch an object of its own."""

import asyncio
import contextvars
import hashlib
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from jaxagents.rollout.replay import Branches, Use, copy_of
from jaxagents.rollout.scope import CURRENT, EpisodeState
from jaxagents.rollout.state.versions import Instance, Repeat, Step, Version
from jaxagents.rollout.tools import secret_arguments
from jaxagents.support.describe import describe, name_of
from jaxagents.support.threads import kind_of, queueing
from jaxagents.types.errors import Outage, UserError
from jaxagents.types.tree import Place, Task


class Stepper:
    """Takes one episode's steps in one environment.

    A step that another branch has taken is served from the tree. For a step of its own, a branch
    takes over the live object, or else makes a new one. That catches up from the latest snapshot,
    and repeats any steps after it.

    Args:
        state: The episode.
        factory: Makes the object.
        task: The episode's task, whose text is no secret.
        timeout: The deadline of a step. By default it is `rollout.tool_timeout`.
        has_secrets: False if the factory's arguments need not be searched for keys and passwords.
    """

    def __init__(
        self,
        state: EpisodeState,
        factory: partial,
        task: Task,
        timeout: float = 0,
        has_secrets: bool = True,
    ) -> None:
        self._state, self.factory = state, factory
        self._timeout = timeout or state.config.tool_timeout
        self._find_secrets = partial(secret_arguments, task=task, episode=state.episode)
        self._secrets: tuple[str, ...] = ()
        if has_secrets:
            arguments = describe([factory.args, factory.keywords])
            self._secrets = self._find_secrets(factory.func, arguments)
        self._version = Version()
        self._last_place: Place = ()
        self._has_left = False
        self._one_at_a_time = asyncio.Lock()
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()

    async def step(self, step: Step) -> Any:
        """Returns a step's result. It may be awaited from any thread, and by the reward."""
        if self._has_left:
            raise UserError(f"{name_of(self.factory)} was closed when its episode ended.")
        work = self._step_for_reward if self._state.has_ended else self._step_for_team
        with queueing():  # The step has its own deadline, so that of a reward or a tool waits.
            has_a_scope = CURRENT.get(None) is not None
            if has_a_scope and asyncio.get_running_loop() is self._loop:
                return await work(step)
            # The scheduler tells from the context which episode the work belongs to.
            context = contextvars.copy_context() if has_a_scope else self._context.copy()
            running = context.run(asyncio.run_coroutine_threadsafe, work(step), self._loop)
            return await asyncio.wrap_future(running)

    async def _step_for_team(self, step: Step) -> Any:
        state = self._state
        scope, place = state.next_place(is_tool=True)
        self._refuse_race(place)
        arguments = describe([step.args, step.kwargs])
        method = getattr(self.factory.func, step.method, None)
        secrets = self._secrets + self._find_secrets(method, arguments, is_method=True)
        name = f"{name_of(self.factory)}.{step.method}"
        async with self._one_at_a_time:  # Behind a gateway, an agent's threads may race.
            branches = state.replay.forks_before(state.branches, state.calls_before_use(scope))
            take = partial(self._take, self._version, copy_of(step), branches)
            use = Use(name, arguments, take, secrets, lineage=self._version.lineage)
            if step.repeat is Repeat.NEVER:
                use.in_a_rerun = "refuse"
            elif step.may_print_the_time:
                use.in_a_rerun = "keep"
            return await state.use(scope, place, use, self._arrive)

    async def _step_for_reward(self, step: Step) -> Any:
        """Takes a step that is no part of the episode, and that no other branch shares."""
        async with self._one_at_a_time:
            return self._arrive(await self._take(self._version, step, self._all_forks()))

    def _all_forks(self) -> Branches:
        return self._state.replay.forks_before(self._state.branches, self._state.episode.calls)

    def _arrive(self, version: Version) -> Any:
        """Moves the episode on to a version, and returns or raises what its step did."""
        self._version = version
        if version.mistake:
            raise version.mistake
        return copy_of(version.result)

    async def _take(self, before: Version, step: Step, branches: Branches) -> Version:
        """Takes a step from a version, with further tries after an outage."""
        attempt = partial(self._try, before, step, branches)
        service = (kind_of(self.factory), step.method)
        version = await self._state.replay.with_retries(service, attempt)
        if version is None:
            name = f"{name_of(self.factory)}.{step.method}"
            raise Outage(f"{name} had an outage, and its environment could not be rebuilt.")
        return version

    async def _try(self, before: Version, step: Step, branches: Branches) -> Version | None:
        """Returns the version after a step, or None if the object had not caught up rightly."""
        replay, instance = self._state.replay, None
        try:
            async with before.lock:
                if before.snapshot_mistake:
                    raise before.snapshot_mistake
                instance, before.instance = before.instance, None
                if instance and instance.takes_snapshots and branches != before.branches:
                    replay.closers.append(partial(before.free_snapshots, self._timeout))
                    await instance.add_snapshot(before)
            has_caught_up = True
            if instance is None:
                instance = Instance(self._timeout)
                has_caught_up = await self._catch_up(instance, before)
            # Even an object that has not caught up shows whether an outage recurs.
            result, mistake = await instance.take(step)
        except BaseException:  # The object's state is now unknown.
            before.was_lost = True
            if instance:
                await instance.close()
            raise
        if not has_caught_up:
            await instance.close()
            return None
        steps = f"{before.lineage} {step.method} {describe([step.args, step.kwargs])}"
        lineage = hashlib.sha256(steps.encode(errors="replace")).hexdigest()
        version = Version(before, step, copy_of(result), mistake, branches, lineage, instance)
        replay.closers.append(version.close_instance)
        return version

    async def _catch_up(self, instance: Instance, target: Version) -> bool:
        """Brings a new object to a version. After an outage, it returns whether that worked."""
        await instance.open(self.factory)
        start, later = target.since_snapshot()
        if start.snapshots:
            await instance.restore(start.snapshots[0])
        has_caught_up = True
        for version in later:
            problem = ""
            if version.step.repeat is Repeat.NEVER:
                problem = _SHARED_STATE
            elif version.step.repeat is Repeat.AGAIN:
                result, _ = await instance.take(version.step)
                problem = "" if describe(result) == describe(version.result) else _OTHER_RESULT
            if problem and not target.was_lost:
                name = f"{name_of(self.factory)}.{version.step.method}"
                raise self._state.replay.scheduler.user_error(f"{name} {problem} {_INDEPENDENT}")
            has_caught_up &= not problem
        return has_caught_up

    async def leave(self) -> None:
        """Closes the object as the episode ends, unless another branch may go on with it."""
        self._has_left = True
        if self._all_forks() == self._version.branches:
            await self._version.close_instance()

    def _refuse_race(self, place: Place) -> None:
        """Stops the run if this step and the last one are in parallel children of a gather."""
        # In a place, even indices are positions in a scope, and odd ones are a gather's children.
        pairs = enumerate(zip(place, self._last_place, strict=False))
        first_difference = next((index for index, (here, last) in pairs if here != last), 0)
        self._last_place = place
        if first_difference % 2:
            message = "Parallel children of team.gather cannot share an environment."
            raise self._state.replay.scheduler.user_error(message)


_OTHER_RESULT = (
    "gave another result when it was repeated for a fork. Seed the environment from the task, or "
    "give it `snapshot` and `restore`."
)
_SHARED_STATE = (
    "came before a fork, and may have changed a server that all branches share. Tell team.mcp "
    'state="session" if each connection has its own state, or state="none" if there is none.'
)
_INDEPENDENT = "Otherwise set branching.rule=independent, which replays nothing."


class Method:
    """Stands for one method of an environment. Calling it gives a step to await."""

    def __init__(self, stepper: Stepper, name: str) -> None:
        self.stepper, self.name = stepper, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine:
        return self.stepper.step(Step(self.name, args, kwargs))


class Environment:
    """Stands in for the object that `team.env` opened. Any public name is one of its methods."""

    def __init__(self, state: EpisodeState, factory: partial, task: Task) -> None:
        self._stepper = Stepper(state, factory, task)
        state.closers.append(self._stepper.leave)

    def __getattr__(self, name: str) -> Callable[..., Coroutine]:
        if name.startswith("_"):
            raise AttributeError(name)
        return Method(self._stepper, name)
