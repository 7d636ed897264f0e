import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from jaxagents.models.encoder import TextEncoder
from jaxagents.support.hub import model_folder
from jaxagents.types.errors import UserError
from tests.retrieval.bert_checkpoints import VOCABULARY, reference_vectors, write_bert

TEXTS = ["Who wrote it", "", "Zoë [PAD] 1990", "a text of medium length", "far too long " * 30]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "contriever")


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def write_modules(folder, pooling, *extra):
    kinds = {"Transformer": "", "Pooling": "1_Pooling", **dict.fromkeys(extra, "2")}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": v} for k, v in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({pooling: True}))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(edit(tensors), path, {"format": "pt"})


def test_contriever_is_a_plain_mean_without_prefixes(folder):
    expected = reference_vectors(folder, TEXTS, normalize=False)
    encoder = TextEncoder(str(folder))
    assert_close(encoder.embed_queries(TEXTS), expected)
    assert_close(encoder.embed_passages(TEXTS), expected)


@pytest.mark.long
def test_pretrained_e5_matches_transformers():
    try:
        folder = model_folder("intfloat/e5-small-v2")
    except UserError as error:
        pytest.skip(str(error))
    encoder = TextEncoder("intfloat/e5-small-v2")
    assert TextEncoder(f"e5:{folder}").digest == encoder.digest
    with pytest.raises(UserError, match="Give its kind"):
        TextEncoder(str(folder))
    texts = ["Who designed the Eiffel Tower?", "Beyoncé was born in Houston."]
    prefixed = [f"{kind}: {text}" for kind in ("query", "passage") for text in texts]
    ours = np.concatenate([encoder.embed_queries(texts), encoder.embed_passages(texts)])
    assert_close(ours, reference_vectors(folder, prefixed, normalize=True))


def test_sentence_transformers_files_set_pooling_norm_and_prompts(folder):
    edit_config(folder, architectures=["BertModel"])
    write_modules(folder, "pooling_mode_cls_token", "Normalize")
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {"query": "find: "}}')
    expected = reference_vectors(folder, ["find: a cat"], normalize=True, pooling="cls")
    assert_close(TextEncoder(str(folder)).embed_queries(["a cat"]), expected)


def test_older_checkpoint_layout_in_bfloat16(folder):
    edit_tensors(folder, lambda tensors: {k: v.bfloat16() for k, v in tensors.items()})
    expected = reference_vectors(folder, TEXTS, normalize=False)

    def old_names(tensors):
        renamed = {"bert.embeddings.position_ids": torch.arange(40), "cls.bias": torch.ones(3)}
        for name, tensor in tensors.items():
            name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            renamed[f"bert.{name}"] = tensor
        return renamed

    edit_tensors(folder, old_names)
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY))
    assert_close(TextEncoder(str(folder)).embed_queries(TEXTS), expected)


def test_a_vector_does_not_depend_on_the_rest_of_the_batch(folder):
    encoder = TextEncoder(str(folder))
    crowd = encoder.embed_queries([*TEXTS[1:] * 37, TEXTS[0]])
    np.testing.assert_array_equal(crowd[-1], encoder.embed_queries(TEXTS[:1])[0])


def test_a_lone_surrogate_is_dropped(folder):
    vectors = TextEncoder(str(folder)).embed_queries(["ab\ud800c", "abc"])
    np.testing.assert_array_equal(vectors[0], vectors[1])


def test_digest_follows_the_settings_and_not_the_place(original, folder):
    digest = TextEncoder(original).digest
    assert TextEncoder(str(folder)).digest == digest
    assert TextEncoder(f"e5:{folder}").digest != digest
    assert TextEncoder(str(folder.rename(folder.with_name("e5-tiny")))).digest == digest


@pytest.mark.parametrize("name", ["my_encoder", "e5-small"])
def test_a_folder_whose_files_do_not_tell_its_kind_needs_one(folder, name):
    edit_config(folder, architectures=["BertModel"])
    folder = folder.rename(folder.with_name(name))
    with pytest.raises(UserError, match=f"e5:{folder} .* plain:{folder}"):
        TextEncoder(str(folder))
    expected = reference_vectors(folder, ["query: a cat"], normalize=True)
    assert_close(TextEncoder(f"e5:{folder}").embed_queries(["a cat"]), expected)


BIAS = "encoder.layer.1.output.dense.bias"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: edit_config(f, model_type="roberta"), "model_type 'roberta'"),
        (lambda f: edit_config(f, hidden_act="relu"), "hidden_act 'relu'"),
        (lambda f: edit_config(f, num_hidden_layers=1), "BERT has not: encoder.layer.1"),
        (lambda f: edit_config(f, intermediate_size=64), "does not fit its config"),
        (lambda f: edit_tensors(f, lambda t: {k: t[k] for k in t if k != BIAS}), f"lacks .*{BIAS}"),
        (lambda f: write_modules(f, "pooling_mode_max_tokens"), "pooling_mode_max_tokens"),
        (lambda f: write_modules(f, "pooling_mode_mean_sqrt_len_tokens"), "sqrt"),
        (lambda f: write_modules(f, "pooling_mode_mean_tokens", "Dense"), "Dense module"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "cannot be read"),
        (lambda f: (f / "tokenizer.json").write_text("{"), "tokenizer .* cannot be read"),
    ],
)
def test_a_model_that_would_embed_wrongly_is_refused(folder, damage, cause):
    damage(folder)
    with pytest.raises(UserError, match=cause):
        TextEncoder(str(folder))
