"""Measures how much of its evidence each question finds, among all of a task file's paragraphs.

python benchmarks/retrieval_recall.py hotpotqa/dev.json.gz [--encoder intfloat/e5-small-v2]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from jaxagents.data.corpus import pool_passages
from jaxagents.data.reading import read_tasks
from jaxagents.retrieval.building import build_index
from jaxagents.retrieval.opening import load_encoder, open_retriever
from jaxagents.scorers.evidence import evidence_recall


def main() -> None:
    """Builds the index, searches it, and prints one JSON line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks")
    parser.add_argument("--encoder", default="")
    parser.add_argument("-k", type=int, default=5)
    args = parser.parse_args()

    tasks = list(read_tasks(args.tasks))
    questions = [task.question for task in tasks]
    with tempfile.TemporaryDirectory() as folder:
        encoder = load_encoder(args.encoder)
        started = time.perf_counter()
        manifest = build_index(pool_passages(tasks), Path(folder), encoder=encoder)
        build_seconds = time.perf_counter() - started
        retriever = open_retriever(Path(folder))
        retriever.search(questions, args.k)  # Compiles.
        started = time.perf_counter()
        results = retriever.search(questions, args.k)
        search_seconds = time.perf_counter() - started

    recalls = [evidence_recall(hits, t.evidence) for hits, t in zip(results, tasks, strict=True)]
    figures = {
        "method": args.encoder or "bm25",
        "questions": len(tasks),
        "passages": manifest.passages,
        f"recall@{args.k}": round(statistics.mean(recalls), 3),
        "standard_error": round(statistics.stdev(recalls) / len(recalls) ** 0.5, 3),
        "all_found": round(recalls.count(1) / len(recalls), 3),
        "build_s": round(build_seconds, 1),
        "queries_per_s": round(len(tasks) / search_seconds),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
