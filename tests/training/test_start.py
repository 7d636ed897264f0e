"""A run embeds its corpus only after everything that can refuse it."""

import json
import shutil

import pytest
from filelock import FileLock

import jaxagents as ja
from jaxagents.assembly.corpora import index_bytes
from jaxagents.assembly.models import find_model
from jaxagents.config.recipes import build_config
from jaxagents.retrieval import dense
from tests.retrieval.bert_checkpoints import write_bert
from tests.training.test_training import doors_config


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def config(encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXAGENTS_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.jsonl").write_text('{"text": "one"}\n{"text": "two"}\n')
    data = {"data.corpus": "corpus.jsonl", "data.encoder": encoder, "data.eval": "", "steps": 1}
    return lambda **changes: build_config(doors_config(**data | changes))


@pytest.fixture(autouse=True)
def embedded(monkeypatch):
    embed, seen = dense.embed, []
    monkeypatch.setattr(dense, "embed", lambda some, e: seen.extend(some) or embed(some, e))
    return seen


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.name": "./absent"}, "absent"),
        ({"role.max_prompt_tokens": 10**6}, "positions"),
        ({"credit.rule": "teacher", "teacher.source": "./absent"}, "absent"),
        ({"data.eval": "absent.jsonl"}, "absent"),
        ({"data.corpus": "absent.jsonl"}, "absent"),
        ({"data.corpus": "", "data.encoder": "./absent"}, "absent"),
    ],
)
def test_a_bad_setting_comes_first_and_leaves_no_run(config, embedded, tmp_path, changes, cause):
    with pytest.raises(ja.UserError, match=cause):
        ja.train(config(**changes), "run")
    assert not embedded
    assert not (tmp_path / "run").exists()


def test_memory_is_checked_first_with_the_size_of_the_corpus_known(config, embedded, monkeypatch):
    def refuse(*_):
        raise ja.UserError(f"{index_bytes(config(), 1):d} bytes")

    monkeypatch.setattr("jaxagents.assembly.models.Models.fit_to_memory", refuse)
    with pytest.raises(ja.UserError, match="bytes"):
        ja.train(config(), "run")
    assert not embedded


def test_the_lock_and_the_weights_come_first(config, embedded, tmp_path):
    with FileLock(tmp_path / "run/.lock"), pytest.raises(ja.UserError, match="Another process"):
        ja.train(config(), "run")
    model = shutil.copytree(find_model(config().model.name), tmp_path / "model")
    shape = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(shape | {"intermediate_size": 8}))
    with pytest.raises(ja.UserError, match="mlp"):
        ja.train(config(**{"model.name": str(model)}), "run")
    assert not embedded


def test_a_second_start_reads_no_passage(config, embedded, monkeypatch):
    ja.train(config(), "run")
    monkeypatch.setattr("jaxagents.data.corpus.read_corpus", lambda _: pytest.fail("read again"))
    assert ja.train(config(steps=2), "run").step == 2
    assert [passage.text for passage in embedded] == ["one", "two"]
