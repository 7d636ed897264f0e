"""Reads how an encoder embeds a text: its sizes, pooling and prefixes. It imports no JAX."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxagents.support.hub import read_json
from jaxagents.types.errors import UserError

MAX_TOKENS = 512
_SUPPORTED = {"hidden_act": "gelu", "position_embedding_type": "absolute"}
_DEFAULTS: dict[str, Any] = {"type_vocab_size": 2, "layer_norm_eps": 1e-12, **_SUPPORTED}
KINDS = ("e5", "plain")
"""E5 was trained with prefixes and unit vectors. A plain encoder is only what its files say."""


class UnknownKind(UserError):
    """Reports that neither an encoder's files nor the user say whether its texts need prefixes."""


@dataclass(frozen=True)
class EmbeddingConfig:
    """Holds all that decides a text's vector, but for the weights and the vocabulary.

    The first eight fields are keys of `config.json`. An index stores a digest of all the values, so
    their order must stay.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    type_vocab_size: int
    layer_norm_eps: float
    max_tokens: int
    pooling: str
    normalize: bool
    query_prefix: str
    passage_prefix: str


def split_kind(name: str) -> tuple[str, str]:
    """Returns the two parts of `KIND:MODEL`. The kind is empty if the name states none."""
    kind, colon, model = name.partition(":")
    return (kind, model) if colon and kind in KINDS else ("", name)


def read_config(folder: Path, name: str) -> EmbeddingConfig:
    """Reads the sentence-transformers files of the encoder `name`, which is in `folder`.

    With no such files, as for Contriever, a text's vector is the plain mean of its tokens'.
    """
    config = _DEFAULTS | read_json(folder / "config.json")
    for key, value in {"model_type": "bert", **_SUPPORTED}.items():
        if config.get(key) != value:
            raise UserError(
                f"Encoder {name!r} has {key} {config.get(key)!r}; only {value!r} works."
            )
    sizes = [field.name for field in dataclasses.fields(EmbeddingConfig)][:8]
    if missing := [key for key in sizes if key not in config]:
        raise UserError(f"The config.json of encoder {name!r} lacks {', '.join(missing)}.")

    listed: Any = read_json(folder / "modules.json")
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
    if extra := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise UserError(f"Encoder {name!r} has a {min(extra)} module, which is not supported.")
    pooling = read_json(folder / modules.get("Pooling", "1_Pooling") / "config.json")
    flags = [key for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    mode = "+".join(flag.split("_")[2] for flag in flags if "sqrt" not in flag)
    mode = str(pooling.get("pooling_mode") or (mode if flags else "mean"))
    if mode not in ("mean", "cls"):
        raise UserError(f"Encoder {name!r} pools by {flags or mode}; only mean and cls work.")

    prompts = read_json(folder / "config_sentence_transformers.json").get("prompts") or {}
    passage_prompt = prompts.get("passage") or prompts.get("document")
    is_contriever = config.get("architectures") == ["Contriever"]
    is_e5 = _kind_of(name, bool(prompts.get("query") or passage_prompt) or is_contriever) == "e5"
    longest = read_json(folder / "sentence_bert_config.json").get("max_seq_length") or MAX_TOKENS
    return EmbeddingConfig(
        **{key: config[key] for key in sizes},
        max_tokens=min(longest, config["max_position_embeddings"]),
        pooling=mode,
        normalize=is_e5 or "Normalize" in modules,
        query_prefix=prompts.get("query") or ("query: " if is_e5 else ""),
        passage_prefix=passage_prompt or ("passage: " if is_e5 else ""),
    )


def _kind_of(name: str, files_tell: bool) -> str:
    """Returns the encoder's kind: the one stated, or else the one that its hub name shows.

    A folder can be called anything, so it is refused unless its files tell.
    """
    kind, model = split_kind(name)
    if kind:
        return kind
    if not Path(model).expanduser().is_dir():
        return "e5" if "e5" in re.split(r"[^a-z0-9]+", Path(model).name.lower()) else "plain"
    if not files_tell:
        raise UnknownKind(
            f"The files of the encoder {model} do not say whether its texts need prefixes. Give "
            f"its kind: e5:{model} for an E5 model, or plain:{model} for one with no prefixes."
        )
    return "plain"
