"""Checks each kernel that this device should run, and a whole gradient against float32."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxagents.assembly.models import Model
from jaxagents.backends.backend import Backend, Workload, paged_fault
from jaxagents.backends.choice import keep_compiled_programs, local_backend
from jaxagents.cli.bench.random_model import open_models, random_weights
from jaxagents.cli.bench.shapes import QWEN3_0_6B, Shaped
from jaxagents.cli.bench.update_alone import random_targets
from jaxagents.cli.check.summary import TOLERANCE, Report, Result, outcome
from jaxagents.config.recipes import build_config
from jaxagents.distributed.exchange import dealt_out
from jaxagents.models.decoder import Params
from jaxagents.models.families import read_architecture
from jaxagents.models.kernels.trial import grouped_fault, update_fault
from jaxagents.models.sharding import one_device_mesh, replica_shape
from jaxagents.sampling.paged_attention import PagedAttention
from jaxagents.sampling.portable_attention import PortableAttention
from jaxagents.sampling.trial import sampler_fault

# Two layers, of which the second has a sliding window.
_WINDOWED = {"use_sliding_window": True, "sliding_window": 512, "max_window_layers": 1}


def check_kernels(report: Report) -> None:
    """Reports each result, on Qwen3-0.6B's heads or, on a CPU, on narrow ones."""
    keep_compiled_programs()
    backend = local_backend("accelerator")
    width, length = (32, 1152) if backend.platform == "cpu" else (None, 4096)
    shape = Shaped("update", QWEN3_0_6B | _WINDOWED | {"vocab_size": 1024}, 0).cut(width, 2).model
    arch = read_architecture(shape)
    work = Workload(arch, np.dtype(backend.usual_dtype(arch)), one_device_mesh(), length)
    for check, kernel, fault in _trials(backend, work):
        report(outcome(check, f"It {fault}" if fault else "", kernel=kernel))
    report(_gradient(shape, length))


def _trials(backend: Backend, work: Workload) -> Iterator[tuple[str, str, str]]:
    """Yields the name of each check, the name of its kernel, and its fault or ""."""
    layout = (replica_shape(work.mesh), None, work.max_length)
    case = (work.heads, work.windows, work.dtype)
    if kernels := backend.attention_kernels(work):
        attention = PagedAttention(*layout, kernels.page, kernels=kernels)
        yield "sampler_kernel", kernels.name, paged_fault(attention, *case)
        fault = update_fault(kernels, work.heads, work.max_length, work.windows, work.dtype)
        yield "update_kernel", kernels.name, fault
    yield "portable_sampler", "plain", sampler_fault(PortableAttention(*layout), *case)
    if backend.platform != "cpu" and (product := backend.experts_kernel()):
        yield "experts_kernel", backend.platform, grouped_fault(product, 768, 2048)


def _gradient(shape: Mapping[str, Any], length: int) -> Result:
    """Compares the gradient of this device's usual path with the portable path's in float32."""
    role = {"max_prompt_tokens": length - 64, "max_tokens": 64}
    common = {
        "backend": "accelerator",
        "role": role,
        "learner.pack_tokens": [length + 128],
        "loss.importance_cap": 0.0,  # By default it differs between the two compute types.
    }
    portable = {"model": {"dtype": "float32", "fused_attention": False}}
    usual = open_models(shape, build_config(common), needs=()).main
    exact = open_models(shape, build_config(common, portable), needs=()).main
    params = random_weights(exact)
    targets = random_targets(4, length, exact.chat.vocabulary.size, role["max_prompt_tokens"])

    def gradient(model: Model) -> Params:
        learner = model.learner()
        return learner.gradient(params, learner.prepare(dealt_out(targets, learner.all_gather)))[0]

    relative = jax.jit(lambda a, b: optax.tree.norm(optax.tree.sub(a, b)) / optax.tree.norm(b))
    error = float(relative(gradient(usual), gradient(exact)))
    passed = error < TOLERANCE[usual.dtype.itemsize]
    return outcome("gradient", passed=passed, dtype=str(usual.dtype), off_by=error)
