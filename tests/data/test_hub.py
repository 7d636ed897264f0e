"""The real hub client runs against a stand-in server on loopback."""

import gzip
import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest

from jaxagents.data.formats.hub import split_files
from jaxagents.data.reading import read_tasks
from jaxagents.types.errors import UserError

COMMIT = "a" * 40
CONFIGS = [
    {
        "config_name": config,
        "data_files": [{"split": s, "path": f"{config}/{s}-*"} for s in ("train", "validation")],
    }
    for config in ("distractor", "fullwiki")
]


def parquet(question):
    buffer = io.BytesIO()
    rows = [{"question": question, "answer": "x"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


FILES = {
    "README.md": b"A card",
    "distractor/train-00001-of-00002.parquet": parquet("second"),
    "distractor/train-00000-of-00002.parquet": parquet("first"),
    "distractor/validation-00000-of-00001.parquet": parquet("held out"),
    "fullwiki/train-00000-of-00001.parquet": parquet("other config"),
    "extra.jsonl.gz": gzip.compress(b'{"question": "by name", "answer": "x"}'),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        if path == "/api/datasets/lab/qa":
            siblings = [{"rfilename": name} for name in FILES]
            info = {"id": "lab/qa", "sha": COMMIT, "siblings": siblings}
            body = json.dumps(info | {"cardData": {"configs": CONFIGS}}).encode()
        elif path.startswith("/datasets/lab/qa/resolve/"):
            body = FILES.get(path.split("/", 6)[-1])
        else:
            body = None
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


READER = """
import sys
from jaxagents.types.errors import UserError
from jaxagents.data.reading import read_tasks
for source in sys.argv[1:]:
    try:
        print(*(task.question for task in read_tasks(source)), sep=",")
    except UserError as error:
        print(error)
"""


def test_splits_and_files_are_fetched_from_a_hub(tmp_path):
    sources = ["/distractor:train", "/extra.jsonl.gz", "/distractor:valid", "x:train"]
    sources.append("/distractor:train[1:]")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        # The client reads its settings on import, so it needs a process of its own.
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", READER, *(f"hf:lab/qa{rest}" for rest in sources)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    shards, by_name, no_split, no_repo, ranged = done.stdout.splitlines()
    assert (shards, by_name, ranged) == ("first,second", "by name", "second")
    assert "Unknown split 'valid'. Did you mean 'validation'?" in no_split
    assert "hf:lab/qax:train could not be fetched" in no_repo


@pytest.mark.parametrize(
    ("files", "config", "split", "wanted"),
    [
        (["nq/train.jsonl", "nq/test.jsonl", "popqa/test.jsonl"], "nq", "test", [1]),
        (["train.parquet", "test.parquet", "dataset_infos.json"], None, "train", [0]),
        (
            ["data/test-00000-of-00002-f3a.parquet", "data/test-00001-of-00002-9c.parquet"],
            None,
            None,
            [0, 1],
        ),
        (["main/test/0000.parquet", "main/train/0000.parquet"], "main", "train", [1]),
        (["test_2023.csv", "test_2024.csv", "test.csv"], None, "test", [2]),
    ],
)
def test_without_a_card_file_names_give_the_split(files, config, split, wanted):
    assert split_files(files, [], config, split) == [files[index] for index in wanted]


def test_a_cards_star_stays_in_its_folder():
    files = ["a.csv", "old/a.csv"]
    assert split_files(files, [{"data_files": "*.csv"}], None, "train") == ["a.csv"]
    assert split_files(files, [{"data_files": "**/*.csv"}], None, "train") == files


@pytest.mark.parametrize(
    ("files", "configs", "config", "split", "message"),
    [
        (FILES, CONFIGS, None, "train", "name a config.*distractor, fullwiki"),
        (FILES, CONFIGS, "distractor", None, "name a split.*train, validation"),
        (FILES, CONFIGS, "distracter", "train", "Did you mean 'distractor'"),
        (FILES, CONFIGS, "fullwiki", "validation", "has no JSON, CSV or Parquet"),
        (["qa.py"], [], None, "train", "scripts are never run"),
    ],
)
def test_an_unclear_source_is_refused(files, configs, config, split, message):
    with pytest.raises(UserError, match=message):
        split_files(list(files), configs, config, split)


def test_a_malformed_source_shows_the_form():
    with pytest.raises(UserError, match="must be hf:OWNER/NAME"):
        read_tasks("hf:hotpot_qa")
