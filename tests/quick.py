"""A run that takes seconds: the demo's team on a few tasks, with a short warm start."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import jax
import numpy as np

import jaxagents
from jaxagents.demo.worlds import world_tasks

QUICK = {
    "steps": 4,
    "warm_start.steps": 150,
    "rollout.tasks": 8,
    "data.eval_limit": 12,
    "eval.every": 2,
    "checkpoint.every": 2,
    "log.episodes_every": 2,
    "loss.drop_flat": False,
    "sampler.decode_rows": [32],
    "mesh.fsdp": 1,
}


def train(workdir, on_step=None, **overrides):
    return jaxagents.train("mhgpo:demo", workdir, QUICK | overrides, on_step=on_step)


def flags(**overrides):
    return [f"--config.{key}={value}" for key, value in (QUICK | overrides).items()]


def command(*words):
    return [sys.executable, "-m", "jaxagents", *map(str, words)]


def start(*words):
    return subprocess.Popen(command(*words), stderr=subprocess.PIPE, text=True)


def lines(path):
    """A log without its timings."""
    records = map(json.loads, path.read_text().splitlines())
    return [
        {k: v for k, v in record.items() if not k.startswith(("time/", "received_bytes"))}
        for record in records
    ]


def weights(workdir, step=None):
    team = jaxagents.load(workdir, {"mesh.fsdp": 1}, step=step)
    return jax.tree.map(np.array, team.read(lambda stored: stored.whole()))


def unpack_format_1(folder):
    """Small runs of three demos, as commit 4fcfe2b stored them."""
    with tarfile.open(Path(__file__).parent / "runs/format_1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def unpack_format_2(folder):
    """A small project with three runs, as commit ed629b0 stored them."""
    with tarfile.open(Path(__file__).parent / "runs/format_2.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def write_tasks(path, split, count):
    """World tasks in a layout with paragraphs."""
    records = [
        {
            "id": task.id,
            "question": task.question,
            "answers": task.answers,
            "paragraphs": [
                {"title": p.title, "text": p.text, "is_supporting": p in task.evidence}
                for p in task.passages
            ],
        }
        for task in world_tasks(split)[:count]
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
