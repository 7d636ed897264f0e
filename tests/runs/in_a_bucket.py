"""The body of `test_bucket`: a process of its own, as the clients read the environment once."""

import json
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorstore
from etils import epath

import jaxagents
from jaxagents.cli import main
from jaxagents.runs.folder import RunFolder
from tests.quick import lines, train, unpack_format_1, weights
from tests.runs.emulator import serving

RUN = "gs://runs/one"


def check_emulator():
    """Writers that take turns must read the manifest back, which a checkpoint does by chance."""
    spec = {"driver": "ocdbt", "base": "gs://runs/turns/"}
    stores = [tensorstore.KvStore.open(spec).result() for _ in range(2)]
    for turn in range(4):
        stores[turn % 2].write(str(turn), b"").result()
    assert len(stores[0].list().result()) == 4


def check(on_disk, scratch):
    bucket, taken = epath.Path(RUN), []

    def second_trainer(metrics):
        with pytest.raises(jaxagents.UserError, match="Another process is training"):
            train(RUN)

    train(RUN, on_step=second_trainer)
    # A save that was cut short leaves all but its mark.
    (bucket / "checkpoints/4/commit_success.txt").unlink()
    (bucket / ".lock").write_text(json.dumps({"holder": "dead", "until": time.time() - 1}))
    train(RUN, on_step=lambda metrics: taken.append(metrics["step"]))
    assert taken == [3, 4]
    jax.tree.map(np.testing.assert_array_equal, weights(RUN), weights(on_disk))
    for log in on_disk.rglob("*.jsonl"):
        assert lines(bucket / log.relative_to(on_disk)) == lines(log), log
    assert (bucket / "report.html").exists()

    def taken_over(metrics):
        (bucket / ".lock").write_text(json.dumps({"holder": "other", "until": 0}))

    with pytest.raises(jaxagents.UserError, match="taken over"):
        train(RUN, steps=6, on_step=taken_over)
    assert jaxagents.load(RUN).step == len(lines(bucket / "metrics.jsonl")) == 4

    train(RUN, steps=6, **{"checkpoint.keep": 1, "data.eval": ""})
    kept = {path.name for path in (bucket / "checkpoints").iterdir()}
    assert {"0", "6"} <= kept < {"0", "2", "4", "6"}
    assert main(["report", RUN, "--out", str(scratch / "report.html")]) == 0
    assert '"steps":6' in (scratch / "report.html").read_text()
    with pytest.raises(jaxagents.UserError, match="local path"):
        jaxagents.load(RUN).export("gs://runs/model")
    with pytest.raises(jaxagents.UserError, match="gs://absent/run"):
        train("gs://absent/run")


def check_migration(scratch):
    on_disk, bucket = unpack_format_1(scratch / "stored") / "opd", epath.Path("gs://runs/old")
    stored = [*on_disk.rglob("config.json"), *on_disk.rglob("*.jsonl")]
    for file in stored:
        (bucket / file.relative_to(on_disk)).write_bytes(file.read_bytes())
    assert main(["report", str(bucket), "--out", str(scratch / "old.html")]) == 0
    assert json.loads((bucket / "config.json").read_text())["format"] == 1
    with RunFolder(bucket).locked(), RunFolder(on_disk).locked():
        for file in stored:
            assert (bucket / file.relative_to(on_disk)).read_bytes() == file.read_bytes(), file


if __name__ == "__main__":
    with serving("runs"):
        check_emulator()
        check_migration(Path(sys.argv[2]))
        check(*map(Path, sys.argv[1:]))
