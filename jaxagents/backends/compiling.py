"""Traces and compiles a run's largest prefill, decode and gradient programs, on shapes alone."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxagents.backends.hlo import Program
from jaxagents.backends.memory import GB
from jaxagents.backends.offline import compile_offline
from jaxagents.backends.placement import Placement
from jaxagents.config.roles import roles_on
from jaxagents.learning.learner import programs
from jaxagents.learning.losses import StopGradient
from jaxagents.learning.packing import to_pack
from jaxagents.learning.passes import trained_shapes
from jaxagents.models.decoder import param_shapes
from jaxagents.models.lora import overlay
from jaxagents.models.sharding import (
    by_row,
    data_devices,
    first_replica,
    param_shardings,
    replicated,
)
from jaxagents.sampling import programs as sampling
from jaxagents.sampling.batches import decode_batch, prefill_batch

_TEMPORARY = ("activations", "attention", "logits")


def traced_programs(placement: Placement) -> Iterator[tuple[str, jax.stages.Traced]]:
    """Yields the largest `prefill` and `decode` and, for a model that is trained, `gradient`."""
    settings = placement.sampler_settings(placement.arch.vocab, stop_ids=(0,))
    adapters = placement.published if placement.lora else []
    batch = prefill_batch(settings, [], settings.prefill_tiles[-1], adapters)
    yield "prefill", sampling.prefill.trace(*sampler_arguments(placement, settings, batch))

    roles = roles_on(placement.config, placement.key)
    rows, reads = decode_batch(settings, [], max(settings.decode_rows), adapters)
    rows = rows._replace(
        top_k=np.zeros_like(rows.tokens) if any(role.top_k for role in roles) else None,
        top_p=np.ones_like(rows.temperatures) if any(role.top_p < 1 for role in roles) else None,
    )
    decode = sampling.decoding(settings.joins_weights)
    yield "decode", decode.trace(*sampler_arguments(placement, settings, (rows, reads)))
    if placement.trained:
        yield "gradient", _gradient(placement)


def _placed(tree: Any, sharding: NamedSharding) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def sampler_arguments(model: Placement, settings: sampling.SamplerSettings, batch: tuple) -> tuple:
    """Returns all the arguments of one replica's prefill or decoding of `batch`, as shapes."""
    arch = model.arch
    mesh = first_replica(model.sampler_mesh)

    def published(*parts: Any) -> Any:
        shapes = sampling.unstack.eval_shape(arch, mesh, model.dtype, *parts)
        return jax.tree.map(_placed, shapes, param_shardings(shapes, arch, mesh, fsdp=False))

    weights = published(param_shapes(arch))
    if model.lora and model.published:
        adapter = trained_shapes(model.pass_settings(arch.vocab))
        weights = overlay(weights, published(*[adapter] * len(model.published)))
    shapes = sampling.pool_maker(settings, mesh).eval_shape()
    pool = list(map(_placed, shapes, sampling.pool_shardings(arch, mesh)))
    return settings, weights, pool, *_placed(batch, replicated(mesh))


def _gradient(placement: Placement) -> jax.stages.Traced:
    """Traces the gradient of the largest pack, with the inputs that the config's loss needs."""
    config = placement.config
    mesh = placement.mesh
    settings = placement.pass_settings(placement.arch.vocab)
    update = programs(settings, placement.optimizer, mesh)
    empty = to_pack([], data_devices(mesh), [max(placement.pack_tokens)], arch=placement.arch)
    pack = _placed(empty, by_row(mesh))
    scores = pack.rows.advantage
    has_old_log_probs = config.learner.minibatches * config.learner.epochs > 1
    fixed = StopGradient(
        scores if has_old_log_probs else None,
        scores if config.loss.kl else None,
        scores if settings.loss.objective.is_sequence_level else None,
    )
    params = update.state_layout.params
    base = placement.layout(placement.start_dtype) if placement.lora else None
    scale = np.float32(1) if placement.dtype == np.float16 else None
    with_entropy = bool(config.loss.entropy)
    return update.accumulate.trace(with_entropy, params, params, pack, fixed, base, scale)


def compiled_figures(placement: Placement) -> Iterator[dict[str, Any]]:
    """Compiles each program for absent GPUs, and yields its line of `plan --compile`.

    A peak is the compiler's figure for the program, plus all that is held beside it.
    """
    memory = placement.memory()
    # The compiler's figure replaces our estimates of a program's temporary arrays.
    estimate = placement.footprint.rollout(placement.sampler_sizes, published=0)["sampling"]
    sampler = sum(memory.rollout.values()) - estimate
    update = sum(size for name, size in memory.update.items() if name not in _TEMPORARY)
    # cuDNN says how much room it wants only on a real GPU.
    update += placement.footprint.kernel_workspace(max(placement.pack_tokens))
    for name, traced in traced_programs(placement):
        start = time.perf_counter()
        compiled = compile_offline(traced)
        seconds = time.perf_counter() - start
        text = compiled.as_text()
        used = compiled.memory_analysis()
        assert text is not None and used is not None
        temporary = used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
        held = sum(memory.always.values()) + (update if name == "gradient" else sampler)
        exchanged = Program(text).collective_bytes()
        yield {
            "program": name,
            "peak_gb": round((held + temporary) / GB, 2),
            "temporary_gb": round(temporary / GB, 2),
            "compile_s": round(seconds, 1),
            "fused_attention": "__cudnn$fmha" in text,
            "collective_gb": {kind: round(size / GB, 3) for kind, size in exchanged.items()},
        }
