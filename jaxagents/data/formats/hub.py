"""Finds and fetches the files of a data set on the Hugging Face hub. It runs no loading script."""

import fnmatch
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxagents.types.errors import UserError, unknown

_SOURCE = re.compile(
    r"hf:(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/:]+))?(?:/(?P<part>[^:]+))?(?::(?P<split>.+))?"
)
_DATA_FILE = re.compile(r"\.(parquet|jsonl?|csv|tsv)(\.(gz|bz2|xz|zst|zip))?$")
_SHARD = re.compile(r"-\d{5}(-of-\d+.*)?$")


def hub_files(source: str) -> Iterator[tuple[str, Path]]:
    """Yields the name and the cached copy of each file of an `hf:` source, fetching it in turn."""
    from huggingface_hub import HfApi, hf_hub_download

    if not (parsed := _SOURCE.fullmatch(source)):
        raise UserError(
            f"{source} must be hf:OWNER/NAME[@REVISION][/CONFIG]:SPLIT or hf:OWNER/NAME/FILE."
        )
    repo, revision, part, split = parsed.groups()
    try:
        if split is None and part and (_DATA_FILE.search(part) or part.endswith((".zip", ".gz"))):
            files = [part]
        else:
            info = HfApi().dataset_info(repo, revision=revision)
            revision = info.sha  # All shards come from one commit, even if the branch moves.
            configs = getattr(info.card_data, "configs", None) or []
            listed = [sibling.rfilename for sibling in info.siblings or []]
            files = split_files(listed, configs, part, split)
        for file in files:
            path = hf_hub_download(repo, file, repo_type="dataset", revision=revision)
            yield f"hf:{repo}/{file}", Path(path)
    except UserError as error:
        raise UserError(f"{source}: {error}") from None
    except Exception as error:  # The client's errors and its transport's share no base.
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"{source} could not be fetched from the hub: {cause}") from error


def split_files(
    files: Sequence[str], configs: Sequence[Mapping], config: str | None, split: str | None
) -> list[str]:
    """Returns those of a data set's `files` that hold one split of one config.

    It goes by the `configs` of the data set's card, or else by the files' names. `config` and
    `split` may be None where there is only one, or where the card names a default config.
    """
    files = sorted(file for file in files if _DATA_FILE.search(file))
    if not files:
        raise UserError("it has no JSON, CSV or Parquet file, and loading scripts are never run.")
    declared = {entry.get("config_name", "default"): entry for entry in configs}
    if config is None and declared:
        defaults = [name for name, entry in declared.items() if entry.get("default")]
        config = next(iter(defaults or declared)) if defaults or len(declared) == 1 else "default"
        if config not in declared:
            raise UserError(f"name a config, as in /{min(declared)}: {', '.join(declared)}.")

    entry = declared.get(config, {})
    if "data_files" in entry:
        splits = _declared_splits(files, entry["data_files"], entry.get("data_dir", ""))
    else:
        by_folder = _splits_by_name(files)
        folder = entry.get("data_dir", None if entry else config)
        if folder is None and len(by_folder) > 1:
            raise UserError(f"name one of its folders: {', '.join(sorted(by_folder))}.")
        folder = next(iter(by_folder)) if folder is None else folder.strip("/")
        if folder not in by_folder:
            raise unknown("config", folder, {*declared, *by_folder})
        splits = by_folder[folder]

    if split is None and len(splits) > 1:
        raise UserError(f"name a split, as in :{min(splits)}: {', '.join(splits)}.")
    split = split or next(iter(splits))
    if split not in splits:
        raise unknown("split", split, splits)
    if not splits[split]:
        raise UserError(f"split {split!r} has no JSON, CSV or Parquet file.")
    return splits[split]


def _declared_splits(files: list[str], data_files: Any, folder: str) -> dict[str, list[str]]:
    """Returns each split's files, by any of the three forms that a card's `data_files` takes."""
    if isinstance(data_files, Mapping):
        patterns = dict(data_files)
    elif isinstance(data_files, list) and data_files and isinstance(data_files[0], Mapping):
        patterns = {item["split"]: item["path"] for item in data_files}
    else:
        patterns = {"train": data_files}
    splits = {}
    for split, paths in patterns.items():
        globs = [f"{folder}/{path}" for path in ([paths] if isinstance(paths, str) else paths)]
        splits[split] = [file for file in files if any(_matches(file, glob) for glob in globs)]
    return splits


def _matches(file: str, glob: str) -> bool:
    """Returns whether a path fits a glob, in which a single star stays within one folder."""
    glob = "/".join(part for part in glob.split("/") if part not in ("", "."))
    if "**" in glob:
        return fnmatch.fnmatchcase(file, glob.replace("**/", "*"))
    return file.count("/") == glob.count("/") and fnmatch.fnmatchcase(file, glob)


def _splits_by_name(files: list[str]) -> dict[str, dict[str, list[str]]]:
    """Returns the files of each folder and split, as their names tell.

    A name is `CONFIG/SPLIT.jsonl`, `CONFIG/SPLIT-00000-of-00002.parquet` or
    `CONFIG/SPLIT/0.parquet`.
    """
    folders: dict[str, dict[str, list[str]]] = {}
    for file in files:
        folder, _, stem = _DATA_FILE.sub("", file).rpartition("/")
        if stem in ("dataset_infos", "dataset_info"):
            continue
        if stem.isdigit():
            folder, _, stem = folder.rpartition("/")
        splits = folders.setdefault(folder, {})
        splits.setdefault(_SHARD.sub("", stem), []).append(file)
    return folders
