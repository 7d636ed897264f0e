"""Run folders on gs://, against an emulator. It all runs with no network but its own loopback."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.long
def test_a_run_in_a_bucket_equals_one_on_disk(finished_run, tmp_path, bubblewrap):
    offline = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
    command = [*offline, sys.executable, "-m", "tests.runs.in_a_bucket", finished_run, tmp_path]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
