"""The packages of a GPU machine with no network: JAX's usual stack, and `make wheels`' own."""

import re
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

STACK = (
    *("jax", "flax", "optax", "orbax-checkpoint", "chex", "transformers"),
    *("filelock", "httpx", "jinja2", "psutil", "pyarrow", "rich", "scipy"),
)
_MAKEFILE = (Path(__file__).parents[1] / "Makefile").read_text().replace("\\\n", " ")
WHEELS = set(re.search(r"^WHEELS := (.*)", _MAKEFILE, re.M)[1].split())


def requirements_of(name, extras=()):
    listed = map(Requirement, metadata.requires(name) or ())
    wanted = [{"extra": extra} for extra in ("", *extras)]
    return [one for one in listed if not one.marker or any(map(one.marker.evaluate, wanted))]


def closure(names):
    """These distributions, and all that they require."""
    seen, waiting = set(), [(name, frozenset()) for name in names]
    while waiting:
        if (item := waiting.pop()) not in seen:
            seen.add(item)
            waiting += [(one.name, frozenset(one.extras)) for one in requirements_of(*item)]
    return {canonicalize_name(name) for name, _ in seen}


def hide_other_packages(folder):
    """Writes a `sitecustomize` that makes every other installed package unimportable."""
    there = closure(STACK) | WHEELS | {"jaxagents-rl", "setuptools"}
    hidden = [
        module
        for module, names in metadata.packages_distributions().items()
        if module.isidentifier() and not there & set(map(canonicalize_name, names))
    ]
    (folder / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys(set({hidden}) - sys.modules.keys()))"
    )
