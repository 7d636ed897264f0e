import dataclasses
import socket
import sys

import pytest

from jaxagents.assembly.datasets import read_datasets
from jaxagents.config.recipes import build_config
from jaxagents.data.corpus import read_corpus
from jaxagents.data.reading import read_tasks
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage, Task
from tests.data.prepared_tfds import prepare_tfds

ZURICH, BERN = Passage("Zürich", "A city on a lake."), Passage("Bern", "The federal city.")
TRAIN = [
    Task(f"Où est {n}?", ("Zürich", str(n)), f"t{n}", (BERN, ZURICH), evidence=(ZURICH,))
    for n in range(5)
]
TEST = [Task("Which is the capital?", ("Bern",), "e0")]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    def refuse(*args, **kwargs):
        pytest.fail("a prepared data set needs no network")

    folder = tmp_path_factory.mktemp("tfds")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", refuse)
        patch.setattr(socket.socket, "connect", refuse)
        patch.setenv("TFDS_DATA_DIR", str(folder))
        yield prepare_tfds(folder, {"train": TRAIN, "test": TEST})


def read(source):
    return [dataclasses.replace(task, gold={}) for task in read_tasks(source)]


def test_a_prepared_data_set_is_read_without_tensorflow(source, capsys):
    assert read(f"{source}:train") == TRAIN
    assert read(f"{source}:1.0.0:test") == TEST
    assert read(f"{source}:train[1:3]") == TRAIN[1:3]
    assert list(read_corpus(f"{source}:train")) == [BERN, ZURICH]
    assert "tensorflow" not in sys.modules
    assert capsys.readouterr().out == ""


def test_with_no_split_train_is_read_and_that_is_said(source, caplog):
    assert read(source) == TRAIN
    assert "names no split" in caplog.text


def test_an_evaluation_never_falls_back_on_train(source):
    config = build_config("direct_answer:demo")
    with pytest.raises(UserError, match="name its split after a colon: test, train"):
        read_datasets(source, config, held_out=True)
    assert len(read_datasets(f"{source}:test", config, held_out=True)[0].tasks) == 1


def test_an_unknown_split_is_named(source):
    with pytest.raises(UserError, match=r"Unknown split 'dev'.*'test'"):
        read_tasks(f"{source}:dev")


def test_an_unknown_name_is_refused_briefly(source):
    with pytest.raises(UserError, match="no_such_set not found") as refusal:
        read_tasks("tfds:no_such_set")
    assert len(str(refusal.value)) < 500


def test_tfrecord_files_are_refused_with_the_remedy(source, tmp_path, monkeypatch):
    prepare_tfds(tmp_path, {"test": TEST})
    (info,) = tmp_path.rglob("dataset_info.json")
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    with pytest.raises(UserError, match="Prepare it with file_format='array_record'"):
        read_tasks(source)


def test_a_builder_is_prepared_on_first_use(source, capsys):
    import tensorflow_datasets as tfds

    class BuiltOnDemand(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"question": tfds.features.Text(), "answer": tfds.features.Text()}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {"test": self._generate_examples()}

        def _generate_examples(self):
            yield 0, {"question": "What is 6 times 7?", "answer": "6*7=42\n#### 42"}

    (task,) = read_tasks("tfds:built_on_demand")
    assert (task.question, task.answers) == ("What is 6 times 7?", ("42",))
    assert capsys.readouterr().out == ""
