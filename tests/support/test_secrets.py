import json

import pytest

from jaxagents.support.secrets import masked, secrets_in, without_secrets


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
        "keys": ["a", "b"],
        "token": 151643,
        "max_tokens": 10**7,
        "api_key_file": "~/.keys/openai",
        "api_key_variable": "OPENAI_API_KEY",
        "pair": ["key", "door"],
        "prompt": "You are the bearer of news.",
    }
    assert without_secrets(options) == options
