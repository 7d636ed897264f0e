"""Measures the time, memory and disk space of a BM25 index of generated passages.

    python benchmarks/retrieval_scale.py 100000 1000000

A passage has a two-word title and 100 words of text, like those of the usual Wikipedia corpus.
Words follow Zipf's law over 2 million, none of them a stop word, so the index is larger and the
commonest terms are commoner than in English. A query is 8 words of some passage.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

VOCABULARY, TITLE_WORDS, TEXT_WORDS = 2_000_000, 2, 100
QUERIES, QUERY_WORDS = 500, 8

# A new process, so that the time to open includes the imports.
SEARCH = """
import json, sys, time
started = time.perf_counter()
from jaxagents.retrieval.opening import open_retriever
retriever = open_retriever(sys.argv[1])
opened = time.perf_counter()
queries = json.load(open(sys.argv[2]))
found = retriever.search(list(queries.values()), 5)
print(json.dumps({
    "open_s": round(opened - started, 2),
    "queries_per_s": round(len(queries) / (time.perf_counter() - opened)),
    "source_in_top_5": sum(
        any(hit.id == source for hit in hits) for source, hits in zip(queries, found)
    ) / len(queries),
}))
"""


def write_corpus(path: Path, count: int) -> dict[str, str]:
    """Writes `count` passages, and returns queries by the id of the passage that each is from."""
    rng = np.random.default_rng(0)
    queries = {}
    with path.open("w") as file:
        for row in range(count):
            ranks = (VOCABULARY ** rng.random(TITLE_WORDS + TEXT_WORDS)).astype(int).tolist()
            words = [f"w{rank:04x}" for rank in ranks]
            title, text = " ".join(words[:TITLE_WORDS]), " ".join(words[TITLE_WORDS:])
            print(json.dumps({"id": str(row), "contents": f'"{title}"\n{text}'}), file=file)
            if row % max(1, count // QUERIES) == 0:
                queries[str(row)] = " ".join(rng.choice(words, QUERY_WORDS, replace=False))
    return queries


def run_python(*arguments: str | Path) -> tuple[dict, float, float]:
    """Runs Python, and returns the JSON that it printed, its seconds and its peak gigabytes."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("A step of the benchmark failed.")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return json.loads(printed), time.perf_counter() - started, peak_bytes / 1e9


def measure(count: int, folder: Path) -> dict:
    """Builds and searches an index of `count` passages, each in a new process."""
    corpus, index, queries = folder / "corpus.jsonl", folder / "index", folder / "queries.json"
    queries.write_text(json.dumps(write_corpus(corpus, count)))
    built, build_seconds, build_gb = run_python(
        "-P", "-m", "jaxagents", "index", corpus, "--out", index
    )
    searched, _, search_gb = run_python("-c", SEARCH, index, queries)
    return {
        "passages": built["passages"],
        "build_s": round(build_seconds),
        "build_peak_gb": round(build_gb, 2),
        "disk_gb": round(sum(path.stat().st_size for path in index.iterdir()) / 1e9, 2),
        "search_peak_gb": round(search_gb, 2),
        **searched,
    }


def main() -> None:
    """Prints a JSON line for each number of passages."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("passages", type=int, nargs="+")
    for count in parser.parse_args().passages:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(count, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
