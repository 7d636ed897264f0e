"""Finds keys and passwords by the names that they go under, and keeps them out of stored text."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from jaxagents.types.errors import UserError

HIDDEN = "<secret>"
_ALWAYS = {"password", "passwd", "pwd", "passphrase", "secret", "credential", "credentials"}
_ALWAYS |= {"apikey", "authorization", "auth", "cookie", "bearer", "sig", "signature"}
_ORDINARY = {
    "key": "sort answer question group cache primary foreign text label id name field column "
    "input output result state reward gold target prompt task row dict lookup index",
    "token": "eos bos pad unk sep cls mask stop end start begin special think next last first "
    "answer yes no",
}
"""Words after which these two name no secret."""

_IN_URL = re.compile(r"://(?:[^/\s:@]*:([^/\s]+)|([^/\s:@]+))@")
_IN_QUERY = re.compile(r"[?&;]([\w.-]+)=([^&#\s'\"<>]+)")
_IN_REPR = re.compile(r"""\b(\w+)['"]?\s*[=:]\s*['"]([^'"\s]+)['"]""")


def names_secret(name: str) -> bool:
    *before, last = [
        "",
        *re.findall(r"[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()),
    ]
    return last in _ALWAYS or (last in _ORDINARY and before[-1] not in _ORDINARY[last].split())


def secrets_in(value: Any, name: str = "") -> set[str]:
    """Those in JSON-like data: under a telling name, or inside an address or an object's repr."""
    if isinstance(value, Mapping):
        return {one for key, item in value.items() for one in secrets_in(item, str(key))}
    if isinstance(value, list | tuple):
        return {one for item in value for one in secrets_in(item, name)}
    if not isinstance(value, str) or not value:
        return set()
    if names_secret(name):
        return {value, value.split()[-1] if value.strip() else value} - {HIDDEN}
    named = {secret for key, secret in _IN_REPR.findall(value) if names_secret(key)}
    return (named | set(_in_addresses(value))) - {HIDDEN}


def _in_addresses(text: str) -> Iterator[str]:
    if "://" in text:
        found = [password or token for password, token in _IN_URL.findall(text)]
        found += [value for key, value in _IN_QUERY.findall(text) if names_secret(key)]
        for secret in found:
            yield from (secret, unquote(secret))


def without_secrets(value: Any, name: str = "") -> Any:
    """Settings, with each secret replaced by `HIDDEN`."""
    if isinstance(value, Mapping):
        return {key: without_secrets(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, name) for item in value]
    if not (secrets := secrets_in(value, name)):
        return value
    if names_secret(name):
        return HIDDEN
    return re.sub(_delimited(secrets), HIDDEN, value)


def distinctive(secrets: Iterable[str]) -> set[str]:
    """Those that can be masked wherever they occur, as they are no ordinary word or number."""
    return {one for one in secrets if len(one) >= 12 or (len(one) >= 6 and not one.isalpha())}


def masked(value: Any, secrets: Collection[str]) -> Any:
    """A record, with stars for `secrets` and for those in addresses. Text keeps its length."""
    if isinstance(value, Mapping):
        return {key: masked(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item, secrets) for item in value]
    if isinstance(value, str):
        patterns = [_any_of(found)] if (found := {s for s in secrets if s in value}) else []
        patterns += [_delimited(found)] if (found := set(_in_addresses(value))) else []
        for pattern in patterns:
            value = re.sub(pattern, lambda one: "*" * len(one[0]), value)
    return value


def refuse_hidden(settings: Mapping[str, Any], section: str) -> None:
    for name, value in settings.items():
        if HIDDEN in repr(value):
            raise UserError(
                f"The run's {section}.{name} holds a key or a password, which is never stored. "
                f"Pass it again, as in --config.{section}.{name}=..."
            )


def _delimited(secrets: Collection[str]) -> str:
    return rf"""(?<=[:=/'"])(?:{_any_of(secrets)})(?=[@&#\s'"<>]|$)"""


def _any_of(secrets: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(secrets, key=len, reverse=True)))
