import os
from pathlib import Path

import pytest

# Read when jax is first imported, here and in subprocesses.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public benchmarks, which the project does not ship."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("JAXAGENTS_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("no benchmark files: set JAXAGENTS_TEST_DATA to their folder")
    return folder
