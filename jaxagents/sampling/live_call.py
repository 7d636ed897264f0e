"""The host's record of one request while it is being sampled."""

from collections.abc import Sequence

import numpy as np

from jaxagents.sampling.prefix_cache import Held
from jaxagents.types.engine import Completion, Request


class LiveCall:
    def __init__(self, request: Request, held: Held) -> None:
        self.request = request
        self.held = held
        self.completion = Completion()
        self.uniforms = np.random.default_rng(request.seed).random(request.max_tokens, np.float32)
        self.finished = False
        self.is_cancelled = False
        self.matcher = request.grammar.matcher() if request.grammar else None
        self.slot = 0
        """Of its recurrent state, if the model has one."""
        self._fed = len(request.prompt) - 1

    @property
    def position(self) -> int:
        """The position of the last token, which is the next to be fed."""
        return len(self.request.prompt) + len(self.completion.ids) - 1

    @property
    def last_token(self) -> int:
        return (self.completion.ids or self.request.prompt)[-1]

    @property
    def cached_tokens(self) -> Sequence[int]:
        """The tokens whose keys and values are in its pages."""
        return (*self.request.prompt, *self.completion.ids)[: self._fed]

    def extend(self, more: Completion, stops: Sequence[int]) -> None:
        request, done = self.request, self.completion
        done.ids += more.ids
        done.log_probs += more.log_probs
        done.entropies += more.entropies
        done.kept += more.kept
        done.routes += more.routes
        self._fed = self.position
        for token in more.ids if self.matcher else ():
            self.matcher.take(token)  # type: ignore[union-attr]
        if request.choices:
            self._finish_if_forced()
        elif request.stop_at and (length := request.stop_at(done.ids)) is not None:
            del done.ids[length:], done.log_probs[length:], done.entropies[length:]
            del done.kept[length:]
            self.finished = True
        elif done.ids[-1] in stops and not request.ignore_eos:
            self.finished = True
        elif len(done.ids) == request.max_tokens:
            self.finished = done.cut = True

    def _finish_if_forced(self) -> None:
        """Once no decision is left, the rest of a choice needs no model."""
        choices, done = self.request.choices, self.completion
        assert choices is not None
        forced: list[int] = []
        while len(allowed := choices.allowed(done.ids + forced)) == 1:
            forced += allowed
        if not allowed:
            done.ids += forced
            done.log_probs += [0.0] * len(forced)
            done.entropies += [0.0] * len(forced)
            done.kept += [1.0] * len(forced) * bool(done.kept)
            self.finished = True
