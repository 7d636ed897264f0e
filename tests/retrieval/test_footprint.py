import json

import jax
import pytest
import torch
import transformers

from jaxagents.assembly.corpora import index_bytes
from jaxagents.config.recipes import build_config
from jaxagents.models import encoder as encoder_module
from jaxagents.retrieval import exact_search
from jaxagents.retrieval.building import build_index
from jaxagents.retrieval.opening import load_encoder, open_retriever
from jaxagents.types.tree import Passage
from tests.retrieval.bert_checkpoints import write_bert

GB = 2**30


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return "plain:" + write_bert(tmp_path_factory.mktemp("encoder"), positions=512)


def config(corpus, encoder=""):
    return build_config("mhgpo:demo", {"data.corpus": str(corpus), "data.encoder": encoder})


def test_the_paper_recipe_is_sized_with_no_network(monkeypatch):
    for name in ("snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(f"huggingface_hub.{name}", lambda *_, **__: pytest.fail("fetched"))
    with torch.device("meta"):  # The default config is BERT-base, as is e5-base-v2.
        bert = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
    weights, recipe = 4 * bert.num_parameters(), build_config("mhgpo")
    vectors = index_bytes(recipe, 8, device_bytes=60 * GB) - weights
    assert 1 < vectors / (21_015_324 * 768 * 4 / 8) < 1.05
    assert index_bytes(recipe, 1, device_bytes=60 * GB) == weights


def test_the_estimate_is_what_a_device_then_holds(encoder, tmp_path):
    corpus, devices = tmp_path / "corpus.jsonl", jax.local_device_count()
    corpus.write_text(
        "".join(json.dumps({"text": f"text {n}"}) + "\n" for n in range(10 * devices))
    )
    assert index_bytes(config(corpus, encoder), devices) is None
    foreseen = index_bytes(config(corpus, encoder), devices, 10 * devices)
    retriever = open_retriever(str(corpus), encoder=encoder)
    arrays = jax.tree.leaves([retriever.nearest.__self__._vectors, retriever.encoder._params])
    held = sum(array.addressable_shards[0].data.nbytes for array in arrays)
    scores = 4 * 10 * 32
    assert index_bytes(config(corpus, encoder), devices, 999) == foreseen == held + scores
    corpus.write_text('{"text": "another corpus"}')
    assert index_bytes(config(corpus, encoder), devices) is None


def test_only_dense_search_in_this_process_takes_device_memory(encoder, tmp_path):
    passages, model = [Passage("title", "text")], load_encoder(encoder)
    build_index(passages, tmp_path / "bm25")
    build_index(passages, tmp_path / "dense", encoder=model)
    build_index(passages, tmp_path / "faiss", encoder=model, faiss_factory="Flat")
    for free in (config(""), config(tmp_path / "bm25"), config("http://127.0.0.1:1", encoder)):
        assert index_bytes(free, 1) == 0
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(model._params))
    assert index_bytes(config(tmp_path / "faiss"), 1) == weights
    assert index_bytes(config(tmp_path / "dense"), 1) > weights


@pytest.mark.long
def test_an_accelerator_compiles_four_programs(encoder, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    texts = ["a " * length for length in range(1, 600, 15)]
    programs = (encoder_module._forward, exact_search._best_of_each_device)
    for program in programs:
        program.clear_cache()
    retriever = open_retriever([Passage("", text) for text in texts * 5], encoder=encoder)
    for k in (1, 3, 5, 10):
        retriever.search(texts[: k * k], k)
    assert [program._cache_size() for program in programs] == [3, 1]
