import json
import signal
import time

import pytest

from jaxagents.runs.logs.board import Board
from tests.quick import flags, lines, start, train

_BLOCK, _HEADER, _ENDS_A_RECORD = 32768, 7, (1, 4)


def records_in(file):
    """The file is a LevelDB log of the tracker's own messages."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = file.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        parts += data[at + _HEADER : (at := at + _HEADER + size)]
        if kind in _ENDS_A_RECORD:
            yield Record.FromString(parts)
            parts = b""
        at += -at % _BLOCK if -at % _BLOCK < _HEADER else 0


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_wandb_holds_each_step_once_after_a_kill(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    run, settings = tmp_path / "run", {"steps": 12, "checkpoint.every": 4, "eval.every": 4}
    command = ("train", "mhgpo:demo", "--workdir", run, "--config.log.trackers=[wandb]")
    with start(*command, *flags(**settings)) as process:
        log = run / "metrics.jsonl"
        while not (log.exists() and log.read_text().count("\n") >= 7):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    with start(*command, *flags(**settings)) as process:
        assert "Resuming from step 4" in process.stderr.read()

    (file,) = run.glob("wandb/offline-run-*/*.wandb")
    records = list(records_in(file))
    history = [values_of(one.history.item) for one in records if one.HasField("history")]
    assert [row["_step"] for row in history] == list(range(13))
    assert [row["reward"] for row in history[1:]] == [line["reward"] for line in lines(log)]
    assert [row["_step"] for row in history if "eval/world:test/score" in row] == [0, 4, 8, 12]
    assert any(key.startswith("sample_episodes") for key in history[-1])
    (about,) = (one.run for one in records if one.HasField("run"))
    assert about.run_id == json.loads((run / "config.json").read_text())["id"]
    assert values_of(about.config.update)["steps"] == 12


def test_a_failing_tracker_does_not_stop_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Board, "plot", lambda *given: 1 / 0)
    assert train(tmp_path, steps=2, **{"data.eval": ""}).step == 2
    assert capsys.readouterr().err.count("without the tracker tensorboard") == 1
