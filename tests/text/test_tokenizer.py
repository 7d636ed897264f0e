import json
import subprocess
import sys

import pytest

from jaxagents.text.tokenizer import load_tokenizer
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.errors import UserError
from tests.checkpoints import write_tokenizer
from tests.limits import files_of_at_most


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXAGENTS_CACHE", str(tmp_path / "cache"))


def test_the_kept_tokenizer_is_the_one_that_transformers_loads(smollm):
    from transformers import AutoTokenizer

    ours, theirs = load_tokenizer(smollm), AutoTokenizer.from_pretrained(smollm)
    assert ours.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str()
    assert ours.special_tokens_map == theirs.special_tokens_map
    assert ours.chat_template == theirs.chat_template


def test_a_second_launch_does_not_import_torch(tmp_path):
    folder = write_tokenizer(tmp_path / "model")
    load_tokenizer(folder)
    program = f"""
import sys, pathlib
from jaxagents.text.tokenizer import load_tokenizer
tokenizer = load_tokenizer(pathlib.Path({str(folder)!r}))
tokenizer.apply_chat_template([dict(role="user", content="a")], tokenize=False)
print("torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_an_edited_template_or_config_is_read_again(tmp_path):
    folder = write_tokenizer(tmp_path / "model", "one")
    assert load_tokenizer(folder).chat_template == "one"
    (folder / "chat_template.jinja").write_text("two")
    assert load_tokenizer(folder).chat_template == "two"
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "<|begin|>"}))
    assert load_tokenizer(folder).eos_token == "<|begin|>"


def test_a_broken_tokenizer_is_named_and_not_kept(tmp_path):
    folder = write_tokenizer(tmp_path / "model")
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="Cannot load the tokenizer in"):
        Vocabulary(folder)
    assert not list((tmp_path / "cache/tokenizers").iterdir())


@pytest.mark.parametrize("name", ["tokenizer.json", "options.json"])
def test_a_kept_file_that_was_cut_short_is_rebuilt(tmp_path, name):
    folder = write_tokenizer(tmp_path / "model")
    ids = Vocabulary(folder).encode("abc")
    [kept] = tmp_path.glob(f"cache/tokenizers/*/{name}")
    whole = kept.read_bytes()
    kept.write_bytes(whole[:20])
    assert (Vocabulary(folder).encode("abc"), kept.read_bytes()) == (ids, whole)


def test_a_failed_write_blames_the_cache_and_not_the_model(tmp_path):
    folder, line = (
        write_tokenizer(tmp_path / "model"),
        "^Cannot write .*cache.*too large.*same command",
    )
    with pytest.raises(UserError, match=line), files_of_at_most(1000):
        Vocabulary(folder)
