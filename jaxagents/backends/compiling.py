"""A run's largest prefill, decode and gradient programs, on shapes alone."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxagents.backends.hlo import Program
from jaxagents.backends.memory import GB
from jaxagents.backends.offline import compile_offline
from jaxagents.backends.placement import Placement
from jaxagents.config.roles import from_section, roles_on
from jaxagents.learning.learner import programs
from jaxagents.learning.losses import Fixed
from jaxagents.learning.optimizer import Optimizer
from jaxagents.learning.packing import to_pack
from jaxagents.learning.passes import trained_shapes
from jaxagents.models.decoder import param_shapes
from jaxagents.models.lora import overlay
from jaxagents.models.sharding import (
    AXES,
    by_row,
    data_devices,
    param_shardings,
    replicated,
)
from jaxagents.sampling import programs as sampling
from jaxagents.sampling.batches import decode_batch, prefill_batch, prefill_sizes

_TEMPORARY = ("activations", "attention", "logits")


def traced_programs(placement: Placement) -> Iterator[tuple[str, jax.stages.Traced]]:
    """Yields the largest `prefill` and `decode` and, for a model that is trained, `gradient`."""
    settings, adapters = _settings(placement), _adapters(placement)
    batch = prefill_batch(settings, [], prefill_sizes(settings)[-1], adapters)
    yield "prefill", sampling.prefill.trace(*_arguments(placement, batch))

    roles, size = roles_on(placement.config, placement.key), max(settings.decode_rows)
    rows, reads = decode_batch(settings, [], size, adapters)
    rows = rows._replace(
        top_k=np.zeros(size, np.int32) if any(role.top_k for role in roles) else None,
        top_p=np.ones(size, np.float32) if any(role.top_p < 1 for role in roles) else None,
    )
    yield "decode", traced_decoding(placement, (rows, reads))
    if placement.trained:
        yield "gradient", _gradient(placement)


def traced_decoding(placement: Placement, batch: tuple) -> jax.stages.Traced:
    """Returns the decoding program for a batch as `decode_batch` gives it."""
    decode = sampling.decoding(_settings(placement).joins_weights)
    return decode.trace(*_arguments(placement, batch))


def _placed(tree: Any, sharding: NamedSharding) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def _settings(placement: Placement) -> sampling.SamplerSettings:
    return placement.sampler_settings(placement.arch.vocab, stop_ids=(0,))


def _adapters(placement: Placement) -> list[str]:
    return placement.published if placement.lora else []


def _arguments(placement: Placement, batch: tuple) -> tuple:
    """Returns the shapes of all that one sampler's program takes."""
    arch, mesh = placement.arch, Mesh(placement.sampler_mesh.devices[:1, :1], AXES)
    settings = _settings(placement)

    def published(*parts: Any) -> Any:
        shapes = sampling.unstack.eval_shape(arch, mesh, placement.dtype, *parts)
        layout = param_shardings(shapes, arch, mesh, fsdp=False)
        return jax.tree.map(_placed, shapes, layout)

    weights = published(param_shapes(arch))
    if adapters := _adapters(placement):
        adapter = trained_shapes(placement.pass_settings(arch.vocab))
        weights = overlay(weights, published(*[adapter] * len(adapters)))
    shapes = sampling.pool_maker(settings, mesh).eval_shape()
    pool = list(map(_placed, shapes, sampling.pool_shardings(arch, mesh)))
    return settings, weights, pool, *_placed(batch, replicated(mesh))


def _gradient(placement: Placement) -> jax.stages.Traced:
    config, mesh = placement.config, placement.mesh
    settings = placement.pass_settings(placement.arch.vocab)
    update = programs(settings, from_section(Optimizer, config.optimizer), mesh)
    empty = to_pack([], data_devices(mesh), [max(placement.pack_tokens)], arch=placement.arch)
    pack = _placed(empty, by_row(mesh))
    scores = pack.rows.advantage
    several = config.learner.minibatches * config.learner.epochs > 1
    fixed = Fixed(
        scores if several else None,
        scores if config.loss.kl else None,
        scores if settings.loss.objective.is_sequence_level else None,
    )
    params = update.state_layout.params
    base = placement.layout(placement.start_dtype) if placement.lora else None
    scale = np.float32(1) if placement.dtype == np.float16 else None
    with_entropy = bool(config.loss.entropy)
    return update.accumulate.trace(with_entropy, params, params, pack, fixed, base, scale)


def compiled_figures(placement: Placement) -> Iterator[dict[str, Any]]:
    """A peak is the compiler's figure for the program, plus all that is held beside it."""
    memory, tokens = placement.memory(), max(placement.pack_tokens)
    # These are what the compiler's figure replaces.
    own_use = placement.footprint.rollout(placement.sampler_sizes)["sampling"]
    sampler = sum(memory.rollout.values()) - own_use
    update = sum(size for name, size in memory.update.items() if name not in _TEMPORARY)
    # cuDNN says how much room it wants only on a real GPU.
    update += placement.footprint.kernel_workspace(tokens)
    for name, traced in traced_programs(placement):
        start = time.perf_counter()
        compiled = compile_offline(traced)
        seconds, text, used = (
            time.perf_counter() - start,
            compiled.as_text(),
            compiled.memory_analysis(),
        )
        assert text is not None and used is not None
        own = used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
        held = sum(memory.always.values()) + (update if name == "gradient" else sampler)
        exchanged = Program(text).collective_bytes()
        yield {
            "program": name,
            "peak_gb": round((held + own) / GB, 2),
            "temporary_gb": round(own / GB, 2),
            "compile_s": round(seconds, 1),
            "fused_attention": "__cudnn$fmha" in text,
            "collective_gb": {kind: round(size / GB, 3) for kind, size in exchanged.items()},
        }
