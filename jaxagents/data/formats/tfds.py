"""Reads a data set of tensorflow-datasets, without TensorFlow."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from jaxagents.data.formats.record import Record
from jaxagents.types.errors import UserError

_log = logging.getLogger(__name__)

_SOURCE = re.compile(r"tfds:(?P<name>[^:]+(?::[\d*]+\.[\d*]+\.[\d*]+)?)(?::(?P<split>.+))?")


def require_split(source: str) -> None:
    """Refuses a `tfds:` source that has several splits and names none.

    An evaluation calls this, as it must never fall back on `train`.
    """
    parsed = _SOURCE.fullmatch(source)
    if parsed and not parsed["split"]:
        with _reading(source):
            splits = sorted(map(str, _prepared(parsed["name"]).info.splits))
        if len(splits) > 1:
            raise UserError(
                f"{source} is evaluated on, so name its split after a colon: {', '.join(splits)}."
            )


def tfds_records(source: str) -> Iterator[Record]:
    """Yields the examples of `tfds:NAME[/CONFIG][:VERSION][:SPLIT]`, prepared first if need be."""
    from jaxagents.data.formats.typed_records import plain_records

    if not (parsed := _SOURCE.fullmatch(source)):
        raise UserError(f"{source} must be tfds:NAME[/CONFIG][:VERSION][:SPLIT].")
    with _reading(source):
        builder = _prepared(parsed["name"])
        examples = builder.as_data_source(split=parsed["split"] or _default_split(source, builder))
        yield from plain_records(examples, f"{source}, example")


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A builder can raise anything, from a download to an import.
        cause = " ".join(str(error).partition("Available datasets")[0].split())[:400]
        raise UserError(f"{source} could not be read: {cause}") from error


def _prepared(name: str) -> Any:
    """Returns the builder of a data set, which it first downloads and prepares if need be."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import read_only_builder

    folder = os.environ.get("TFDS_DATA_DIR")  # The library itself looks only when imported.
    try:
        # What is on disk needs neither the builder's code nor the network.
        builder = read_only_builder.builder_from_files(name, data_dir=folder)
    except tfds.core.DatasetNotFoundError:
        # The library prints its progress, and stdout is kept for results.
        with contextlib.redirect_stdout(sys.stderr):
            builder = tfds.builder(name, data_dir=folder, file_format="array_record")
            builder.download_and_prepare()
    if builder.info.file_format not in tfds.core.FileFormat.with_random_access():
        raise UserError(
            f"{builder.data_dir} holds TFRecord files, which need TensorFlow. Prepare it with "
            "file_format='array_record', in another TFDS_DATA_DIR."
        )
    return builder


def _default_split(source: str, builder: Any) -> str:
    splits = sorted(map(str, builder.info.splits))
    if len(splits) == 1:
        return splits[0]
    if "train" not in splits:
        raise UserError(f"name a split, as in :{splits[0]}: {', '.join(splits)}.")
    _log.warning("%s names no split, so 'train' is read. It has: %s.", source, ", ".join(splits))
    return "train"
