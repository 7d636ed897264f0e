"""Two real processes with two devices each build one index, in shards of 8 passages."""

import json
import os
import shutil
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from jaxagents.retrieval import dense
from jaxagents.retrieval.opening import open_retriever
from tests.retrieval.bert_checkpoints import reference_vectors, write_bert

TEXTS = [f"passage {row} " + "ab" * (row % 9) for row in range(53)]
ROWS = list(range(len(TEXTS)))


def run_job(folder, *starts):
    """What each host told, by the start's name and the kind of event."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAXAGENTS_PROCESSES": "2"}
    env |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    command = [sys.executable, Path(__file__).with_name("index_host.py"), json.dumps(starts)]
    hosts = [
        subprocess.Popen(
            command, env=env | {"JAXAGENTS_PROCESS_ID": n}, cwd=folder, stdout=subprocess.PIPE
        )
        for n in "01"
    ]
    try:
        hosts[1].wait(timeout=300)
    finally:
        for host in hosts:
            host.kill()
    told = defaultdict(lambda: ([], []))
    for number, host in enumerate(hosts):
        for line in host.communicate()[0].splitlines():
            if line.startswith(b'["'):
                name, kind, values = json.loads(line)
                told[name, kind][number].extend(values)
    return told


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    write_bert(folder / "encoder")
    for name, texts in (("corpus.jsonl", TEXTS), ("other.jsonl", TEXTS[1:])):
        (folder / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return folder


@pytest.fixture(scope="module")
def told(folder):
    shared, apart, killed = ["shared"] * 2, ["apart0", "apart1"], ["killed0", "killed1"]
    first = run_job(
        folder,
        {"name": "shared", "caches": shared},
        {"name": "apart", "caches": apart},
        {"name": "shared again", "caches": shared},
        {"name": "apart again", "caches": apart},
        {"name": "new host", "caches": ["new", "apart1"]},
        {
            "name": "unequal",
            "caches": ["apart0", "other"],
            "corpora": ["corpus.jsonl", "other.jsonl"],
        },
        {"name": "missing", "caches": apart, "corpora": ["corpus.jsonl", "absent.jsonl"]},
        {"name": "killed", "caches": killed, "dies_at": "24"},
    )
    for copy in ("shrunk", "survivor"):
        shutil.copytree(folder / "killed1", folder / copy)
    return first | run_job(
        folder,
        {"name": "resumed", "caches": killed},
        {"name": "replaced", "caches": ["replacement", "survivor"]},
    )


def open_alone(folder, cache, monkeypatch):
    monkeypatch.setenv("JAXAGENTS_CACHE", str(folder / cache))
    return open_retriever(str(folder / "corpus.jsonl"), encoder=str(folder / "encoder"))


def files(cache):
    [index] = (cache / "indexes").iterdir()
    return {path.name: path.read_bytes() for path in index.glob("[!.]*")}


@pytest.mark.long
def test_two_hosts_build_the_index_that_one_builds(folder, told, monkeypatch):
    hits = [hit.id for hit in open_alone(folder, "alone", monkeypatch).search(["query"], 5)[0]]
    [vectors] = map(np.load, folder.glob("alone/indexes/*/vectors.npy"))
    expected = reference_vectors(folder / "encoder", TEXTS, normalize=False)
    np.testing.assert_allclose(vectors, expected, atol=1e-4)
    for cache in ("shared", "apart0", "apart1", "new", "killed0", "killed1", "replacement"):
        assert files(folder / cache) == files(folder / "alone"), cache
    for start in ("shared", "apart", "new host", "resumed", "replaced"):
        assert told[start, "hits"] == (hits, hits), start


@pytest.mark.parametrize(("start", "readings"), [("shared", 1), ("apart", 2)])
@pytest.mark.long
def test_each_host_embeds_its_share_and_a_second_start_reads_nothing(told, start, readings):
    shares = tuple([row for row in ROWS if row // 8 % 2 == host] for host in (0, 1))
    assert told[start, "embedded"] == shares
    assert sum(map(len, told[start, "read"])) == readings
    assert told[f"{start} again", "read"] == told[f"{start} again", "embedded"] == ([], [])
    assert told[f"{start} again", "hits"] == told[start, "hits"]


@pytest.mark.long
def test_a_kill_loses_at_most_a_shard_of_each_host(told):
    assert told["killed", "embedded"][1] == ROWS[8:16] + ROWS[24:32]
    first, second = told["resumed", "embedded"]
    assert sorted(first + second) == ROWS[16:]


@pytest.mark.long
def test_a_host_with_an_empty_cache_gets_the_vectors_that_another_has(told):
    assert told["new host", "embedded"] == ([], [])
    assert told["replaced", "embedded"] == told["resumed", "embedded"]


@pytest.mark.long
def test_one_host_finishes_what_two_began(folder, told, monkeypatch):
    embed, seen = dense.embed, []
    monkeypatch.setattr(dense, "embed", lambda some, e: seen.extend(some) or embed(some, e))
    open_alone(folder, "shrunk", monkeypatch)
    assert [int(passage.id) for passage in seen] == ROWS[16:]
    assert files(folder / "shrunk") == files(folder / "shared")


@pytest.mark.parametrize(("start", "cause"), [("unequal", "different"), ("missing", "absent")])
@pytest.mark.long
def test_every_host_names_the_trouble_of_one(told, start, cause):
    assert [cause in error for [error] in told[start, "error"]] == [True, True]
    assert told[start, "embedded"] == ([], [])
