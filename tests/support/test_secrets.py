import json
import logging
import traceback

import pytest

from jaxagents.cli.masked_desk import _masked_reply
from jaxagents.support.progress import mask_logging
from jaxagents.support.secrets import (
    HIDDEN,
    could_be,
    masked,
    masking_errors,
    remember,
    remember_for_a_while,
    secrets_in,
    without_secrets,
)
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Reply


@pytest.mark.parametrize(
    "options",
    [
        {"password": 424242},
        {"api_keys": {"openai": "made-up-424242"}},
        {"API_KEY_OPENAI": "made-up-424242", "key2": "made-up-424242"},
        {"accesstoken": "made-up-424242", "HFToken": "made-up-424242"},
        {"headers": [["Authorization", "Bearer made-up-424242"]]},
        {"header": "Authorization: Bearer made-up-424242"},
        {"client": '<in memory>:{"Authorization": "Bearer made-up-424242"}'},
        {"dsn": "host=db user=me password=made-up-424242 port=5"},
        {"dsn": "Server=db;Pwd=made-up-424242;Port=5"},
        {"serper_key": "9f424242c07be1d5a3"},
        {"hf_token": "hf_424242QwErTyUiOpAsDf"},
        {"client": "<in memory>:Pool(first=Client(api_key='424242'))"},
        {"url": "postgres://me:424242@host/db"},
        {"url": "https://host/file?X-Amz-Signature=made-up-424242"},
    ],
)
def test_a_secret_is_found_in_other_forms(options):
    assert "424242" not in json.dumps(
        [without_secrets(options), masked(options, secrets_in(options))]
    )


def test_ordinary_options_are_kept():
    options = {
        "signature": "def add(a, b)",
        "score_key": "f1",
        "memory_key": "chat_history",
        "partition_key": "orders_of_q1_by_region_and_day",
        "output_key": "f1_score",
        "unusual_token": "<|im_end|>",
        "cookies": 3,
        "page": "https://host/list?sort_key=name&page=2",
        "keys": ["a", "b"],
        "token": 151643,
        "max_tokens": 10**7,
        "api_key_file": "~/.keys/openai",
        "api_key_variable": "OPENAI_API_KEY",
        "pair": ["key", "door"],
        "prompt": "You are the bearer of news.",
    }
    assert without_secrets(options) == options


def test_which_names_hold_a_secret_whatever_its_value():
    secret = ("api_key", "OPENAI_API_KEY", "accessToken", "password", "client_secret", "token")
    secret += ("Authorization",)
    plain = ("max_tokens", "tokens", "stop_token", "sort_key", "key_variable", "keywords", "author")
    stored = without_secrets(dict.fromkeys((*secret, *plain), "value"))
    assert tuple(name for name, value in stored.items() if value == HIDDEN) == secret


def test_a_remembered_secret_is_masked_however_it_is_quoted():
    secret = 'made/up "é" 1'
    remember([secret])
    quoted = [secret, json.dumps(secret), "made%2Fup+%22%C3%A9%22+1", {secret: 1}]
    assert "made" not in json.dumps(masked(quoted))
    assert masked(f"<{secret}>") == f"<{'*' * len(secret)}>"


def test_a_key_that_tools_keep_getting_outlasts_those_of_single_episodes():
    for number in range(3000):
        remember_for_a_while(["lasting-key-1", f"passing-key-{number:04d}"])
    assert masked("lasting-key-1 passing-key-0000") == "************* passing-key-0000"


def test_an_error_is_replaced_only_if_it_or_its_cause_quotes_a_secret():
    def fail(cause):
        with masking_errors():
            raise KeyError("no luck") from OSError(2, "refused", cause)

    secret = "made-up-" + "77"
    remember([secret])
    with pytest.raises(KeyError):
        fail("a file")
    with pytest.raises(UserError, match=r"(?s)refused: '\*+'.*KeyError: 'no luck'") as caught:
        fail(secret)
    assert secret not in "".join(traceback.format_exception(caught.value))


def test_a_hidden_place_takes_any_value_and_the_rest_must_be_equal():
    stored = {"url": f"http://me:{HIDDEN}@host/a", "key": HIDDEN}
    assert could_be(stored, {"url": "http://me:new@host/a", "key": "chat_history"})
    assert not could_be(stored, {"url": "http://me:new@host/b", "key": "chat_history"})
    assert not could_be(stored, {"url": "http://me:new@host/a"})


def test_an_address_that_a_role_wrote_reaches_the_caller_whole():
    remember(["made-up-key-5518203"])
    reply = Reply("ssh://git@host/a?key=title made-up-key-5518203")
    assert _masked_reply(reply, "writer").text == "ssh://git@host/a?key=title " + "*" * 19
    assert "title" not in _masked_reply(reply, "team").text


def test_a_users_own_log_handler_works_and_is_masked(caplog):
    remember(["made-up-key-7740912"])
    mask_logging()
    try:
        raise ValueError("made-up-key-7740912")
    except ValueError:
        logging.getLogger("a.library").exception("no luck with %s", "made-up-key-7740912")
    assert (caplog.text.count("*" * 19), "ValueError: ***" in caplog.text) == (3, True)
