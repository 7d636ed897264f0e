"""Finds the corpus that each of a config's task sets searches."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property

from ml_collections import ConfigDict

from jaxagents.assembly.datasets import Dataset, read_datasets
from jaxagents.config.functions import IN_MEMORY
from jaxagents.data.corpus import pool_passages
from jaxagents.models.encoder import TextEncoder
from jaxagents.retrieval.batching import BatchedSearch
from jaxagents.retrieval.exact_search import accelerator_bytes
from jaxagents.retrieval.footprint import device_footprint
from jaxagents.retrieval.hosts import ALONE, Hosts
from jaxagents.retrieval.opening import Opener, check_source, load_encoder, open_passages
from jaxagents.rollout.config import Search
from jaxagents.support.secrets import refuse_hidden
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage


def index_bytes(
    config: ConfigDict,
    local_devices: int,
    passages: int | None = None,
    *,
    device_bytes: int | None = None,
) -> int | None:
    """Returns what dense retrieval holds on one device, or None if that is not known yet.

    It neither fetches nor parses the corpus. `passages` stands in for a count that is not stored.
    Vectors that are too large for devices of `device_bytes` (by default this host's accelerators;
    with none, any size fits) are searched by FAISS on the host, and only the encoder counts.
    """
    source, encoder = config.data.corpus, config.data.encoder
    if not source and not passages:
        source = []  # The tasks' own paragraphs, which are few.
    memory = device_bytes or accelerator_bytes()
    return device_footprint(source, encoder, local_devices, memory, passages)


class Corpus:
    """Holds what one group of tasks searches. It is opened at the first search."""

    def __init__(self, find: Callable[[], tuple[str, Search | None]]) -> None:
        self.name = "none"
        self._find = cache(find)

    def open(self) -> Search | None:
        """Returns the corpus's search, or None if there is nothing to search."""
        self.name, search = self._find()
        return search


class Corpora:
    """Opens a config's corpora. `data.corpus` serves every set, or each pools its paragraphs."""

    def __init__(self, config: ConfigDict) -> None:
        self._config = config
        self._given: Search | None = None
        self._pools: dict[tuple[Passage, ...], Search] = {}

    def check(self) -> None:
        """Refuses a bad corpus or encoder, and learns the corpus's size. It embeds nothing."""
        _ = self._opener or self._encoder

    def open_together(self, datasets: Sequence[Dataset], hosts: Hosts) -> None:
        """Builds their index on all hosts at once. A first search would build it on one alone."""
        # BM25 over the tasks' paragraphs is quick, and can wait to see if the team searches.
        if self._config.data.corpus or self._config.data.encoder:
            self._find(datasets, hosts)

    def for_sets(self, datasets: Sequence[Dataset], held_out_too: bool = False) -> Corpus:
        """Returns the corpus of some sets. Those with no paragraphs borrow the training data's.

        Only `ask` may also borrow the held-out sets'.
        """
        return Corpus(lambda: self._find(datasets, ALONE, held_out_too))

    def _find(
        self, datasets: Sequence[Dataset], hosts: Hosts, held_out_too: bool = False
    ) -> tuple[str, Search | None]:
        if self._opener:
            self._given = self._given or BatchedSearch(self._opener(hosts))
            source = self._config.data.corpus
            return source if isinstance(source, str) else "the given passages", self._given
        if pooled := self._pooled(datasets, hosts):
            return pooled
        lenders = [*self._training, *(self._held_out if held_out_too else ())]
        if borrowed := self._pooled(lenders, hosts):
            return f"{borrowed[0]} (the set has no paragraphs of its own)", borrowed[1]
        return "none", None

    @cached_property
    def _opener(self) -> Opener | None:
        source = self._config.data.corpus
        refuse_hidden({"corpus": source} if isinstance(source, str) else {}, "data")
        if source == IN_MEMORY:
            raise UserError("The run's corpus was a list in memory. Pass data.corpus again.")
        if not isinstance(source, str) and not all(isinstance(p, Passage) for p in source):
            raise UserError("data.corpus is one source, or a list of jaxagents.Passage.")
        return check_source(source, encoder=self._config.data.encoder) if source else None

    @cached_property
    def _encoder(self) -> TextEncoder | None:
        """Returns the encoder, which all pools share so that the devices hold one copy."""
        return load_encoder(self._config.data.encoder)

    @cached_property
    def _training(self) -> list[Dataset]:
        return read_datasets(self._config.data.train, self._config)

    @cached_property
    def _held_out(self) -> list[Dataset]:
        return read_datasets(self._config.data.eval, self._config, held_out=True)

    def _pooled(self, datasets: Sequence[Dataset], hosts: Hosts) -> tuple[str, Search] | None:
        passages = tuple(pool_passages(task for data in datasets for task in data.tasks))
        if not passages:
            return None
        if passages not in self._pools:
            self._pools[passages] = BatchedSearch(open_passages(passages, self._encoder, hosts))
        return f"paragraphs of {', '.join(data.name for data in datasets)}", self._pools[passages]
