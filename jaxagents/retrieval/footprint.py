"""Estimates the device memory that dense retrieval will take, without reading a passage."""

from collections.abc import Sequence
from pathlib import Path

from jaxagents.models.embedding_config import split_kind
from jaxagents.models.encoder import weight_count
from jaxagents.retrieval.cached import PUBLISHED_PASSAGES, CorpusRecord
from jaxagents.retrieval.exact_search import bytes_on_a_device, fits_on_devices
from jaxagents.retrieval.files import Manifest, is_index
from jaxagents.retrieval.opening import is_server
from jaxagents.support.hub import model_config
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage

# The shipped recipes' encoder, so that they can be planned with no network.
_WIDTH_AND_WEIGHTS = {"intfloat/e5-base-v2": (768, 108_891_648)}


def device_footprint(
    source: str | Sequence[Passage],
    encoder: str,
    devices: int,
    device_bytes: int | None,
    passages: int | None = None,
) -> int | None:
    """Returns the bytes that the encoder and the vectors take on one of a host's `devices`.

    It is None if the size of the corpus or of the encoder is unknown. `passages` stands in for a
    size that is not stored. Vectors that are too large for devices of `device_bytes` stay on the
    host, and do not count.
    """
    if not isinstance(source, str):
        passages = len(source)
    elif is_server(source):
        return 0
    elif source and is_index(folder := Path(source).expanduser()):
        manifest = Manifest.load(folder)
        encoder = manifest.encoder and (encoder or manifest.encoder)
        passages = manifest.passages if manifest.kind == "dense" else 0
    elif source and encoder:
        passages = (
            CorpusRecord(source).passage_count() or passages or PUBLISHED_PASSAGES.get(source)
        )
    if not encoder:
        return 0
    if passages is None or not (sizes := _encoder_sizes(split_kind(encoder)[1])):
        return None
    width, weights = sizes
    if device_bytes and not fits_on_devices(passages, width, devices * device_bytes):
        return 4 * weights
    return 4 * weights + bytes_on_a_device(passages, width, devices)


def _encoder_sizes(name: str) -> tuple[int, int] | None:
    """Returns the width of an encoder's vectors and its number of weights, if they can be found."""
    if name in _WIDTH_AND_WEIGHTS:
        return _WIDTH_AND_WEIGHTS[name]
    try:
        config = model_config(name)
        return config["hidden_size"], weight_count(config)
    except (UserError, KeyError):  # Loading it names the cause.
        return None
