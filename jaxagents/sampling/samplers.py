"""The engine of a run with several models: a sampler for each, on the same devices."""

from collections import Counter
from collections.abc import Mapping, Sequence

from jaxagents.config.roles import model_of
from jaxagents.models.decoder import Params
from jaxagents.sampling.sampler import Sampler
from jaxagents.types.engine import Completion, Request


class Samplers:
    def __init__(self, by_model: Mapping[str, Sampler]) -> None:
        self._by_model = by_model

    @property
    def counts(self) -> Counter[str]:
        return sum((sampler.counts for sampler in self._by_model.values()), Counter())

    def fork(self) -> "Samplers":
        return Samplers({key: sampler.fork() for key, sampler in self._by_model.items()})

    def publish(self, weights: Mapping[str, Params], base: str | None = None) -> None:
        for key, sampler in self._by_model.items():
            sampler.publish({n: own for n, own in weights.items() if model_of(n) == key}, base)

    def withdraw(self, names: Sequence[str]) -> None:
        for sampler in self._by_model.values():
            sampler.withdraw(names)

    def submit(self, request: Request) -> None:
        self._by_model[model_of(request.weights)].submit(request)

    def cancel(self, request: Request) -> None:
        self._by_model[model_of(request.weights)].cancel(request)

    def advance(self) -> list[tuple[Request, Completion]]:
        return [done for sampler in self._by_model.values() for done in sampler.advance()]

    def reset(self) -> None:
        for sampler in self._by_model.values():
            sampler.reset()
