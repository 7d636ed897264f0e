"""Tells which values are credentials, and masks them in whatever leaves the process.

A value is secret if

1. it goes under a conventional name for a credential, such as `api_key` or `password`;
2. it is long and random, and its name has the word `key`, `token` or `signature`;
3. it is among an address's credentials; or
4. the user declares it, in the config's `redact`.

The process remembers each secret that it meets, and `masked` replaces those in any output.
"""

import json
import re
import threading
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from jaxagents.types.errors import UserError

HIDDEN = "<secret>"
"""A stored setting holds this in place of a secret."""

_CONVENTIONAL_NAME = re.compile(
    r"^token$|(api|access|auth|secret)_?(key|token)s?$|pass(word|wd|phrase)s?$"
    r"|(^|_)(pwd|secret|credential|auth|authorization|cookie)s?$"
)
_DOUBTFUL_NAME = re.compile(r"(key|token|signature)s?(_|$)")
_HEADER_NAME = re.compile(r"(?i)authorization|x-[\w-]+")
_SECRET_IN_A_QUERY = ("key", "sig", "signature")

_ADDRESS = re.compile(r"""://[^\s'"<>]+""")
_USER_INFO = re.compile(r"://(?:[^/:@]*:([^/]+)|([^/:@]+))@")
_QUERY_PARAMETER = re.compile(r"[?&;]([\w.-]+)=([^&#]+)")
_NAMED_IN_TEXT = re.compile(
    r"""\b([\w-]+)"""  # A name,
    r"""(?:['"]?\s*[=:]\s*b?['"]|=(?=\S{4})|:\s*(?=Bearer |Basic ))"""  # then ="", = or :,
    r"""(?:Bearer |Basic )?(?=([^\s;&'"<>,)]+))"""  # and its value.
)
_FIELD_NAME = re.compile(r"[a-z_]+")

_RECENT_SECRETS = 1024
_lock = threading.Lock()
_configured: set[str] = set()
_recent: dict[str, None] = {}
"""Holds the latest secrets that tools were given. Some last one episode, so old ones go."""


def secrets_in(value: Any, name: str = "") -> set[str]:
    """Returns the secrets in JSON-like data, which itself goes under `name`."""
    if isinstance(value, Mapping | list | tuple):
        return {secret for key, item in _named(value, name) for secret in secrets_in(item, key)}
    if _is_credential(name, value):
        # In "Bearer KEY", the key may turn up without its first word.
        return {str(value), str(value).split()[-1]} - {HIDDEN}
    if not isinstance(value, str):
        return set()
    # A connection string, a header or an object's repr has names of its own.
    named = {text for key, text in _NAMED_IN_TEXT.findall(value) if _is_credential(key, text)}
    return (named | set(_credentials_of_addresses(value))) - {HIDDEN}


def _named(container: Mapping | list | tuple, name: str) -> list[tuple[str, Any]]:
    """Returns each item of a container with the name that it goes under."""
    if isinstance(container, Mapping):
        holds_only_secrets = name.endswith("s") and _CONVENTIONAL_NAME.search(_words(name))
        return [(name if holds_only_secrets else str(key), container[key]) for key in container]
    if len(container) == 2 and _HEADER_NAME.fullmatch(str(container[0])):
        return [(name, container[0]), (container[0], container[1])]
    return [(name, item) for item in container]


def _words(name: str) -> str:
    """Returns a name in snake case, without its digits or the sections before it."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2])
    return "_".join(re.findall("[a-z]+", spaced.lower()))


def _is_credential(name: str, value: Any) -> bool:
    """Returns whether rule 1 or rule 2 makes this whole value a secret."""
    if type(value) is int:
        # The command line reads a password of digits as a number. Counts and token ids are none.
        words = _words(name)
        return value >= 1000 and "token" not in words and bool(_CONVENTIONAL_NAME.search(words))
    if not isinstance(value, str) or not value.strip():
        return False
    words = _words(name)
    if _CONVENTIONAL_NAME.search(words):
        return True
    return bool(_DOUBTFUL_NAME.search(words)) and _looks_random(value)


def _looks_random(text: str) -> bool:
    if len(text) < 12 or re.search(r"\s", text):
        return False
    return len(re.findall(r"\d", text)) >= 4 or bool(re.search("[A-Za-z0-9]{16}", text))


def _credentials_of_addresses(text: str) -> Iterator[str]:
    """Yields the passwords and keys of each URL in a text, both as written and unquoted."""
    for address in _ADDRESS.findall(text):
        for password, token in _USER_INFO.findall(address):
            yield from (password or token, unquote(password or token))
        for name, value in _QUERY_PARAMETER.findall(address):
            if name.lower() in _SECRET_IN_A_QUERY or _is_credential(name, value):
                yield from (value, unquote(value))


def distinctive(secrets: Iterable[str]) -> set[str]:
    """Returns the secrets that can be masked wherever they occur.

    A placeholder such as "none" or "EMPTY" cannot be told from ordinary text. It is masked only
    where it stands under its name.
    """
    return {secret for secret in secrets if len(secret) >= (8 if secret.isalpha() else 6)}


def remember(secrets: Iterable[str]) -> None:
    """Makes `masked` replace these secrets for as long as the process runs."""
    with _lock:
        _configured.update(secrets)


def remember_for_a_while(secrets: Iterable[str]) -> None:
    """Makes `masked` replace these secrets until a thousand newer ones have come."""
    with _lock:
        for secret in secrets:
            _recent.pop(secret, None)
            _recent[secret] = None
        while len(_recent) > _RECENT_SECRETS:
            del _recent[next(iter(_recent))]


def masked(value: Any, more: Collection[str] = (), addresses: bool = True) -> Any:
    """Returns text or JSON-like data with stars in place of each secret. Text keeps its length.

    It masks the secrets that the process remembers and those in `more`. With `addresses`, it also
    masks the credentials in any URL. The result is for showing and storing. Nothing may be computed
    from it.
    """
    if not (all_text := "\0".join(_texts_in(value))):
        return value
    with _lock:
        known = {*_configured, *_recent, *more}
    present = {form for secret in known for form in _forms_of(secret) if form in all_text}
    if not present and not (addresses and "://" in all_text):
        return value
    return _with_stars(value, present, addresses)


def _forms_of(secret: str) -> set[str]:
    """Returns a secret as it is, and as an address, JSON or a repr would quote it."""
    if re.fullmatch(r"[A-Za-z0-9_.-]+", secret):
        return {secret}
    raw = secret.encode(errors="replace")
    quoted = (quote(raw), quote(raw, safe=""), quote_plus(raw))
    return {secret, *quoted, json.dumps(secret)[1:-1], repr(secret)[1:-1]}


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from _texts_in([*value.keys(), *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, str | int):
        yield str(value)


def _with_stars(value: Any, secrets: Collection[str], addresses: bool) -> Any:
    """Does the replacing for `masked`, in every text inside `value`."""

    def stars(match: re.Match) -> str:
        return "*" * len(match[0])

    def masked_address(match: re.Match) -> str:
        credentials = set(_credentials_of_addresses(match[0]))
        return re.sub(_delimited(credentials), stars, match[0]) if credentials else match[0]

    def mask_key(key: Any) -> Any:
        # A record must keep its fields, even if a password happens to be the name of one.
        return key if _FIELD_NAME.fullmatch(str(key)) else _with_stars(key, secrets, addresses)

    if isinstance(value, Mapping):
        return {mask_key(key): _with_stars(value[key], secrets, addresses) for key in value}
    if isinstance(value, list | tuple):
        return [_with_stars(item, secrets, addresses) for item in value]
    if type(value) is int and value >= 10**5 and str(value) in secrets:
        return "*" * len(str(value))
    if not isinstance(value, str):
        return value
    if present := [secret for secret in secrets if secret in value]:
        value = re.sub(_any_of(present), stars, value)
    return _ADDRESS.sub(masked_address, value) if addresses else value


@contextmanager
def masking_errors() -> Iterator[None]:
    """Replaces an error that quotes a secret, itself or in a cause, with a masked `UserError`."""
    try:
        yield
    except Exception as error:
        report = "".join(traceback.format_exception(error)).rstrip()
        if masked(report) == report:
            raise
        raise UserError(masked(str(error) if isinstance(error, UserError) else report)) from None


def without_secrets(value: Any, more: Collection[str] = (), name: str = "") -> Any:
    """Returns settings as they may be stored, with `HIDDEN` for their secrets and for `more`.

    Unlike stars, `HIDDEN` says nothing of a secret's length, so a new key is the same setting.
    """
    if isinstance(value, Mapping | list | tuple):
        items = [without_secrets(item, more, key) for key, item in _named(value, name)]
        return dict(zip(value, items, strict=True)) if isinstance(value, Mapping) else items
    if _is_credential(name, value):
        return HIDDEN
    if not isinstance(value, str):
        return value
    if secrets := secrets_in(value):
        value = re.sub(_delimited(secrets), HIDDEN, value)
    return re.sub(_any_of(more), HIDDEN, value) if more else value


def could_be(stored: Any, value: Any) -> bool:
    """Returns whether `value` equals a stored setting, whatever stands in its hidden places."""
    if stored == HIDDEN:
        return value is not None
    if isinstance(stored, Mapping) and isinstance(value, Mapping):
        return stored.keys() == value.keys() and all(could_be(stored[k], value[k]) for k in stored)
    if isinstance(stored, list) and isinstance(value, list):
        return len(stored) == len(value) and all(map(could_be, stored, value))
    if isinstance(stored, str) and isinstance(value, str) and HIDDEN in stored:
        pattern = ".+".join(map(re.escape, stored.split(HIDDEN)))
        return bool(re.fullmatch(pattern, value, re.DOTALL))
    return stored == value


def refuse_hidden(settings: Mapping[str, Any], section: str) -> None:
    """Refuses stored settings whose secrets the command has not given again."""
    for name, value in settings.items():
        if HIDDEN in repr(value):
            raise UserError(
                f"The run's {section}.{name} holds a key or a password, which is never stored. "
                f"Pass it again, as in --config.{section}.{name}=..."
            )


def _delimited(secrets: Collection[str]) -> str:
    """Returns a pattern for any of the secrets, where it is a whole value as in `key=SECRET&`."""
    return rf"""(?<=[:=/'" ])(?:{_any_of(secrets)})(?=[@&#\s'"<>;,)]|$)"""


def _any_of(secrets: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(secrets, key=len, reverse=True)))
