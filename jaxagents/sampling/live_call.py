"""Tracks one request on the host while it is being sampled."""

from collections.abc import Sequence

import numpy as np

from jaxagents.sampling.prefix_cache import HeldPages
from jaxagents.types.engine import Choices, Completion, Request


class LiveCall:
    """Holds an admitted request, its pages in the pool, and its reply so far."""

    def __init__(self, request: Request, held: HeldPages) -> None:
        self.request = request
        self.held = held
        self.completion = Completion()
        self.uniforms = np.random.default_rng(request.seed).random(request.max_tokens, np.float32)
        """The random number of each token of the reply. They depend only on the request's seed."""
        self.finished = False
        self.is_cancelled = False
        self.matcher = request.grammar.matcher() if request.grammar else None
        self.state_slot = 0
        """The slot of its recurrent state, if the model has one."""
        self._fed = len(request.prompt) - 1

    @property
    def position(self) -> int:
        """Returns the position of the last token, which is the next to be fed to the model."""
        return len(self.request.prompt) + len(self.completion.ids) - 1

    @property
    def last_token(self) -> int:
        """Returns the last token of the reply or, before any, of the prompt."""
        return (self.completion.ids or self.request.prompt)[-1]

    @property
    def cached_tokens(self) -> Sequence[int]:
        """Returns the tokens whose keys and values are in its pages."""
        return (*self.request.prompt, *self.completion.ids)[: self._fed]

    def extend(self, more: Completion, stops: Sequence[int]) -> None:
        """Adds the tokens of one dispatch, and notes whether the call has ended.

        `stops` are the model's end-of-turn ids.
        """
        request = self.request
        reply = self.completion
        reply.ids += more.ids
        reply.log_probs += more.log_probs
        reply.entropies += more.entropies
        reply.kept += more.kept
        reply.routes += more.routes
        self._fed = self.position
        self.finished = self.is_cancelled
        if self.matcher:
            for token in more.ids:
                self.matcher.take(token)
        if request.choices:
            self._finish_if_forced(request.choices)
        elif request.stop_at and (length := request.stop_at(reply.ids)) is not None:
            del reply.ids[length:], reply.log_probs[length:], reply.entropies[length:]
            del reply.kept[length:]
            self.finished = True
        elif reply.ids[-1] in stops and not request.ignore_eos:
            self.finished = True
        elif len(reply.ids) == request.max_tokens:
            self.finished = reply.cut = True

    def _finish_if_forced(self, choices: Choices) -> None:
        """Completes a reply among choices once no decision is left, as that needs no model."""
        reply = self.completion
        forced: list[int] = []
        while len(allowed := choices.allowed(reply.ids + forced)) == 1:
            forced += allowed
        if not allowed:
            reply.ids += forced
            reply.log_probs += [0.0] * len(forced)
            reply.entropies += [0.0] * len(forced)
            reply.kept += [1.0] * len(forced) if reply.kept else []
            self.finished = True
