"""An engine that follows a script, for tests of what happens around the sampler."""

import json
import random
from collections import Counter

from jaxagents.rollout.branching import Plan
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.runner import Rollout, roll_out
from jaxagents.types.engine import Completion
from jaxagents.types.tree import Call, Episode, Reply, Reward, Task, Tree


class Scripted:
    """Replies with `script(prompt text, rng)`, as text or ids. By default it is a random number."""

    def __init__(self, vocabulary, script=None):
        self.vocabulary = vocabulary
        self.script = script or (lambda prompt, rng: str(rng.randrange(10**9)))
        self.batches, self.published = [], []
        self.reset()

    def reset(self):
        self.waiting, self.counts = [], Counter()

    def publish(self, weights, base=None):
        self.published.append(sorted(weights))

    def fork(self):
        return Scripted(self.vocabulary, self.script)

    def withdraw(self, names):
        pass

    def submit(self, request):
        self.waiting.append(request)

    def advance(self):
        batch, self.waiting = self.waiting, []
        self.batches.append(batch)
        return [(request, self.complete(request)) for request in batch]

    def complete(self, request):
        rng, ids = random.Random(request.seed), []
        if request.choices:
            while allowed := request.choices.allowed(ids):
                ids.append(rng.choice(allowed))
        else:
            text = self.script(self.vocabulary.decode(request.prompt), rng)
            said = self.vocabulary.encode(text) if isinstance(text, str) else text
            ids = [*said, self.vocabulary.stop_ids[0]]
        self.counts.update(prompt=len(request.prompt), decoded=len(ids))
        return Completion(ids, [-1.0] * len(ids), [1.0] * len(ids))

    @property
    def sampled(self):
        return sum(map(len, self.batches))


def roll(chat, team, *forks, tasks=None, script=None, plans=None, reward=None, **settings):
    """Rolls out a tree for each task and plan. Returns the trees and the engine."""
    sampler = Scripted(chat.vocabulary, script)
    rollouts = [
        Rollout(task, (index, number), plan)
        for index, task in enumerate(tasks or [Task("q", ("gold",))])
        for number, plan in enumerate(plans or [Plan(forks)])
    ]
    rollout_config = RolloutConfig(
        team, reward or (lambda episode, task: 1.0), {"": chat}, **settings
    )
    return roll_out(rollout_config, sampler, rollouts), sampler


def call(role="role", *parents, prompt=(1,), ids=(2,), **fields):
    fields.setdefault("branch", ((0, 0),))
    return Call(role, Reply("", ids=tuple(ids)), parents=parents, prompt=tuple(prompt), **fields)


def tree_of_outcomes(outcomes, role="role"):
    """An episode of one call for each outcome. None stands for an outage."""
    episodes = [
        Episode(None, [call(role)], [], Reward(value or 0), "excluded" if value is None else "done")
        for value in outcomes
    ]
    return Tree(Task("same text"), episodes)


def tool_call(name, **arguments):
    """A reply that calls a tool, in the form that a template with none of its own gets."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
