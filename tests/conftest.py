import gc
import os
from pathlib import Path

import pytest

# Read when jax is first imported, here and in subprocesses.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# The reference models are too small to gain from torch's threads, which spin against XLA's.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public benchmarks, which the project does not ship."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("JAXAGENTS_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("no benchmark files: set JAXAGENTS_TEST_DATA to their folder")
    return folder


@pytest.fixture(scope="session", autouse=True)
def compilation_cache():
    from jaxagents.backends.choice import keep_compiled_programs

    keep_compiled_programs()


@pytest.fixture(scope="module", autouse=True)
def room_for_compiled_programs():
    """Frees the programs of earlier tests before they use up the process's memory maps.

    XLA maps each kernel of a CPU program apart, and Linux allows a process 65,530 maps.
    """
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 20_000:
        import jax

        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def own_state(tmp_path_factory):
    """The runs that the tests train are not remembered as the user's."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def no_secrets_of_other_tests():
    """A test that forgets to plant its key must not pass because another test has."""
    from jaxagents.support import secrets

    secrets._configured.clear()
    secrets._recent.clear()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    """Between the tries of a call that has an outage."""
    monkeypatch.setattr("jaxagents.rollout.outages.PAUSES", (0.05, 0.05))


@pytest.fixture(scope="session")
def smollm():
    from jaxagents.support.hub import model_folder

    return model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A small random Llama, saved by transformers, with a byte-level tokenizer."""
    from tests.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def chat(tmp_path_factory):
    from jaxagents.text.chat import Chat
    from jaxagents.text.vocabulary import Vocabulary
    from tests.checkpoints import write_tokenizer

    return Chat(Vocabulary(write_tokenizer(tmp_path_factory.mktemp("tokenizer"))))


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A run folder of four steps. Copy it before you change it."""
    from tests.quick import train

    folder = tmp_path_factory.mktemp("finished") / "run"
    train(folder)
    return folder


@pytest.fixture(scope="session")
def bubblewrap():
    """For tests that run code in the sandbox, or run `bwrap` themselves."""
    from jaxagents.tools import sandbox
    from tests.programs import require

    require("bubblewrap", problem=sandbox.isolation_problem())


@pytest.fixture
def tokenised(monkeypatch):
    """Each word that was not remembered, and so reached the tokenizer."""
    from jaxagents.text import encoding

    words, tokenise = [], encoding._Lexicon.__missing__

    def noting(lexicon, word):
        words.append(word)
        return tokenise(lexicon, word)

    monkeypatch.setattr(encoding._Lexicon, "__missing__", noting)
    return words
