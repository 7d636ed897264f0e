"""One host of a job. It opens a corpus for each start it is given, and prints what that took."""

import json
import os
import signal
import sys
import time

from jaxagents.data import corpus
from jaxagents.distributed import hosts
from jaxagents.retrieval import dense, embedding
from jaxagents.retrieval.opening import check_source
from jaxagents.types.errors import UserError

hosts.connect()
hosts._POLL_SECONDS, embedding.SHARD_PASSAGES_PER_DEVICE = 0.02, 4
embed, read_corpus, all_gather = dense.embed, corpus.read_corpus, hosts.all_gather
meetings = []


def tell(kind, value):
    print(json.dumps([start["name"], kind, value]), flush=True)


def embed_or_die(passages, encoder):
    tell("embedded", [int(passage.id) for passage in passages])
    if passages[0].id == start.get("dies_at"):
        os.kill(os.getpid(), signal.SIGKILL)
    return embed(passages, encoder)


def read_slowly(source):
    """It goes on only after the hosts have met, as they must if it were to take an hour."""
    tell("read", [source])
    enough = len(meetings) + 3
    while len(meetings) < enough:
        time.sleep(0.01)
    return read_corpus(source)


dense.embed, corpus.read_corpus = embed_or_die, read_slowly
hosts.all_gather = lambda value: meetings.append(1) or all_gather(value)

for start in json.loads(sys.argv[1]):
    os.environ["JAXAGENTS_CACHE"] = start["caches"][hosts.index()]
    source = start.get("corpora", 2 * ["corpus.jsonl"])[hosts.index()]
    try:
        opener = hosts.with_heartbeat(lambda: check_source(source, encoder="encoder"))  # noqa: B023
        tell("hits", [hit.id for hit in opener(hosts).search(["query"], 5)[0]])
    except UserError as error:
        tell("error", [str(error)])
