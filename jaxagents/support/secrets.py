"""Finds keys and passwords by the names that they go under, and keeps them out of stored text."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from jaxagents.types.errors import UserError

HIDDEN = "<secret>"
_PASSWORDS = {"password", "passwd", "pwd", "passphrase"}
_ALWAYS = _PASSWORDS | {"secret", "credential", "authorization", "auth", "cookie", "bearer"}
_KINDS = "api|access|secret|private|auth|hf|bot|session|refresh"
_TELLING = re.compile(rf"(?:^|_)(?:{_KINDS})_?(?:key|token)s?(?:_(?!file|path|var|env|name)|$)")
_ORDINARY = {
    "key": "sort answer question group cache primary foreign text label id name field column "
    "input output result state reward gold target prompt task row dict lookup index score metric "
    "json info data content context role reply response message title solution",
    "token": "eos bos pad unk sep cls mask stop end start begin special think next last first "
    "answer yes no separator done final finish pause search tool action true false good bad step",
}
"""Words after which these two name no secret."""
_SIGNATURES = ("sig", "signature")
"""Secret only in an address. Elsewhere they are more often a function's."""

_IN_URL = re.compile(r"://(?:[^/\s:@]*:([^/\s]+)|([^/\s:@]+))@")
_IN_QUERY = re.compile(r"[?&;]([\w.-]+)=([^&#\s'\"<>]+)")
_IN_REPR = re.compile(r"""\b([\w-]+)['"]?\s*[=:]\s*b?['"](?:(?:Bearer|Basic) )?([^'"\s]+)['"]""")
_IN_TEXT = re.compile(
    r"""(?i)(?:\b(?:password|passwd|pwd|api[-_]?key)=|\bBearer )(?!['"])([^\s;&'"<>,)]{4,})"""
)


def names_secret(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    before, last = ["", "", *words][-2:]
    return (
        last.removesuffix("s") in _ALWAYS
        or (last in _ORDINARY and before not in _ORDINARY[last].split())
        or bool(_TELLING.search("_".join(words)))
    )


def _inner(name: str, key: Any) -> str:
    """All that an option such as `api_keys` holds is secret, whatever it is called."""
    return name if names_secret(name) and name.lower().endswith("s") else str(key)


def _name_of_items(name: str, items: list | tuple) -> list[str]:
    """A header may be a pair of its name and its value."""
    is_header = len(items) == 2 and re.fullmatch(r"(?i)authorization|x-[\w-]+", str(items[0]))
    return [name, _inner(name, items[0])] if is_header else [name] * len(items)


def secrets_in(value: Any, name: str = "") -> set[str]:
    """Those in JSON-like data: under a telling name, or inside an address or an object's repr."""
    if isinstance(value, Mapping):
        return {one for key, item in value.items() for one in secrets_in(item, _inner(name, key))}
    if isinstance(value, list | tuple):
        return set().union(*map(secrets_in, value, _name_of_items(name, value)))
    # The command line reads a password of digits as a number. A short one may be a token's id.
    if type(value) is int and (value >= 10**6 or any(word in name.lower() for word in _PASSWORDS)):
        return {str(value)} if names_secret(name) else set()
    if not isinstance(value, str) or not value:
        return set()
    if names_secret(name):
        return {value, value.split()[-1] if value.strip() else value} - {HIDDEN}
    named = {secret for key, secret in _IN_REPR.findall(value) if names_secret(key)}
    spelt = distinctive(_IN_TEXT.findall(value))
    return (named | spelt | set(_in_addresses(value))) - {HIDDEN}


def _in_addresses(text: str) -> Iterator[str]:
    if "://" in text:
        found = [password or token for password, token in _IN_URL.findall(text)]
        for key, value in _IN_QUERY.findall(text):
            found += [value] * (names_secret(key) or key.lower().endswith(_SIGNATURES))
        for secret in found:
            yield from (secret, unquote(secret))


def without_secrets(value: Any, name: str = "") -> Any:
    """Settings, with each secret replaced by `HIDDEN`."""
    if isinstance(value, Mapping):
        return {key: without_secrets(item, _inner(name, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_secrets, value, _name_of_items(name, value)))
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
    if type(value) is int and value >= 10**5 and str(value) in secrets:
        return "*" * len(str(value))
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
    return rf"""(?<=[:=/'" ])(?:{_any_of(secrets)})(?=[@&#\s'"<>;,)]|$)"""


def _any_of(secrets: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(secrets, key=len, reverse=True)))
