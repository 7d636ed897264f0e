"""The work that orbax abandons after an error stays off the screen, and nothing else does."""

import asyncio
import logging
import subprocess
import sys
import warnings

import pytest

from jaxagents.runs.orbax_noise import filter_noise

ORIGINS = [("/orbax/write.py", False), ("/team.py", True)]
# What orbax leaves unfinished depends on timing, so a single failure may show nothing.
FAILURES = """
import resource, sys
import jax, numpy as np
from etils import epath
from jaxagents import UserError
from jaxagents.runs.checkpoints import Checkpoints

whole = jax.NamedSharding(jax.make_mesh((1,), ("fsdp",)), jax.P())
rng = np.random.default_rng(0)
weights = {f"w{n}": jax.device_put(rng.random(10 ** (n % 5), "f"), whole) for n in range(20)}
folder, job = epath.Path(sys.argv[1]), sys.argv[2]

def write(name):
    checkpoints = Checkpoints(folder / name, lambda: None)
    with checkpoints.writing():
        checkpoints.save(1, dict.fromkeys("abc", weights))
    return checkpoints

if job == "write":
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
else:
    damaged = write("damaged")
    for file in folder.glob("damaged/1/a/d/*"):
        file.unlink()
for number in range(100):
    try:
        write(str(number)) if job == "write" else damaged.weights(1, "a", weights)
    except UserError:
        print("explained")
"""


@pytest.fixture(autouse=True)
def filters():
    filter_noise()


@pytest.mark.parametrize(("file", "is_shown"), ORIGINS)
def test_an_error_that_nobody_awaited(file, is_shown, caplog):
    try:
        exec(compile("raise ValueError", file, "exec"))
    except ValueError:
        logging.getLogger("asyncio").exception("_GatheringFuture exception was never retrieved")
    assert bool(caplog.records) == is_shown


@pytest.mark.parametrize(
    ("message", "is_shown"),
    [('OUT_OF_RANGE: Error writing "w/0" in OCDBT database at', False), ("no such tool", True)],
)
def test_an_error_with_no_traceback(message, is_shown, caplog):
    loop = asyncio.new_event_loop()
    loop.create_future().set_exception(ValueError(message))
    loop.close()
    assert bool(caplog.records) == is_shown


@pytest.mark.parametrize(("file", "is_shown"), ORIGINS)
def test_a_coroutine_that_never_started(file, is_shown):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        exec(compile("async def work(): pass\nwork()", file, "exec"), {})
    assert [str(each.message) for each in shown] == [
        "coroutine 'work' was never awaited"
    ] * is_shown


@pytest.mark.long
@pytest.mark.parametrize("job", ["write", "read"])
def test_many_real_failures_print_nothing(job, tmp_path):
    words = [sys.executable, "-c", FAILURES, tmp_path, job]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("explained\n" * 100, "")
