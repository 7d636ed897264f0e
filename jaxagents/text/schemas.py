"""Reads a JSON schema: what it accepts, which branches it has, and its grammar."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxagents.text.lark import containing, regex
from jaxagents.types.errors import UserError

Subschema = Mapping[str, Any] | bool
"""This is any part of a schema. True accepts every value, and False none."""

_TYPES = frozenset({"string", "number", "integer", "boolean", "null", "array", "object"})
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_MERGED = ("properties", "additionalProperties")
# These say nothing of a value once every `$ref` has been followed.
_NOTES = (
    *("title", "description", "default", "examples", "discriminator"),
    *("$schema", "$id", "$defs", "definitions"),
)
# With no free white space, a small model cannot spend its whole reply on it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_DAY = (
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
_LEAP_YEAR = r"(?:[1-9]\d(?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00)"
_DATE = rf"(?:[1-9]\d{{3}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_CLOCK})"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HOST = r"[A-Za-z0-9]+(?:[.-][A-Za-z0-9]+)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "hostname": _HOST,
    "email": rf"[\w+-]+(?:\.[\w+-]+)*@{_HOST}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:(?:[\w.~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+",
}


@dataclass(frozen=True)
class Branch:
    """Holds one way to satisfy a schema: parts with no `$ref` or union, all of which must hold."""

    parts: tuple[Mapping[str, Any], ...] = ()

    def values_of(self, keyword: str) -> list[Any]:
        """Returns what each part that has this keyword says for it."""
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def keywords(self) -> set[str]:
        """Returns the keywords that any part uses."""
        return {keyword for part in self.parts for keyword in part}

    @property
    def types(self) -> set[str]:
        """Returns the JSON types that every part allows."""
        types = set(_TYPES)
        for declared in self.values_of("type"):
            names = {declared} if isinstance(declared, str) else set(declared)
            types &= names | {"integer"} if "number" in names else names
        return types

    @property
    def listed(self) -> list[Any] | None:
        """Returns the values that an `enum` or a `const` lists, or None if there is neither."""
        lists = self.values_of("enum") + [[value] for value in self.values_of("const")]
        return lists[0] if lists else None

    @property
    def required(self) -> list[str]:
        """Returns the keys that an object must have."""
        return [key for keys in self.values_of("required") for key in keys]

    @property
    def keys(self) -> list[str]:
        """Returns the keys that an object's schema names, in order."""
        declared = [key for properties in self.values_of("properties") for key in properties]
        return list(dict.fromkeys(declared + self.required))

    def of(self, key: str) -> Subschema:
        """Returns the schema of an object's value under `key`."""
        declared = [
            part.get("properties", {}).get(key, part.get("additionalProperties", True))
            for part in self.parts
        ]
        return _all_of(declared)

    def item(self, index: int) -> Subschema:
        """Returns the schema of an array's item at `index`."""
        declared = []
        for part in self.parts:
            leading = part.get("prefixItems", ())
            declared.append(leading[index] if index < len(leading) else part.get("items", True))
        return _all_of(declared)

    def text_patterns(self) -> list[str]:
        """Returns the rules that bare text must all match in order to be such a string."""
        shortest = max(self.values_of("minLength"), default=0)
        longest = min(self.values_of("maxLength"), default="")
        patterns = [regex(f"(?s:.{{{shortest},{longest}}})")] if shortest or longest != "" else []
        patterns += map(containing, self.values_of("pattern"))
        for name in self.values_of("format"):
            if name not in _FORMATS:
                raise UserError(f"This model's tool calls cannot be held to the format {name!r}.")
            patterns.append(regex(_FORMATS[name]))
        return patterns


class Schema:
    """Holds a whole JSON schema. Its methods take any part of it, and follow `$ref` within it."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self.root = root

    @cached_property
    def _validator(self) -> Any:
        from jsonschema import Draft202012Validator
        from referencing import Registry

        # With a registry of its own, the validator never fetches a `$ref` from the network.
        return Draft202012Validator(self.root, registry=Registry())

    def accepts(self, part: Subschema, value: Any) -> bool:
        """Says whether `value` is valid by this part of the schema."""
        try:
            return self._validator.evolve(schema=part).is_valid(value)
        except Exception as error:  # The validator raises whatever a faulty schema leads to.
            raise UserError(f"The schema is not valid: {str(error)[:200]}") from error

    def branches(self, part: Subschema) -> list[Branch]:
        """Returns the ways to satisfy this part, with `$ref`, `allOf` and unions multiplied out."""
        try:
            return self._branches(part)
        except (TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"The schema is not valid: {error}") from error

    def _branches(self, part: Subschema) -> list[Branch]:
        if isinstance(part, bool):
            return [Branch()] if part else []
        factors = [self._branches(member) for member in part.get("allOf", ())]
        if "$ref" in part:
            factors.append(self._branches(self._target(part["$ref"])))
        for union in (part[key] for key in ("anyOf", "oneOf") if key in part):
            factors.append([branch for option in union for branch in self._branches(option)])
        plain = {key: part[key] for key in part if key not in _COMBINATORS + _NOTES}
        branches = [Branch((plain,))]
        for factor in factors:
            branches = [Branch(left.parts + right.parts) for left in branches for right in factor]
        return [branch for branch in branches if branch.types]

    def _target(self, reference: str) -> Subschema:
        from referencing import Registry
        from referencing.exceptions import Unresolvable
        from referencing.jsonschema import DRAFT202012

        try:
            resolver = Registry().resolver_with_root(DRAFT202012.create_resource(self.root))
            return resolver.lookup(reference).contents
        except Unresolvable:
            raise UserError(f"The schema does not hold its `$ref` {reference[:80]!r}.") from None

    def rule(self, part: Subschema, types: Collection[str] = _TYPES) -> str:
        """Returns the grammar of JSON that is valid by this part, and of one of `types`.

        An object that lists its properties gets no others, unless it says so.
        """
        definitions: dict[str, Subschema] = {}
        try:
            closed = self._closed(part, definitions, {})
        except (TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"The schema is not valid: {error}") from error
        whole = {"allOf": [closed], "$defs": definitions, "x-guidance": _SPACING}
        if set(types) != _TYPES:
            whole["type"] = sorted(types)
        return f"%json {json.dumps(whole)}"

    def _closed(self, part: Subschema, definitions: dict, names: dict[str, str]) -> Subschema:
        """Returns a copy of a part that allows no unlisted property.

        What the part refers to is copied into `definitions`. `names` has each `$ref`'s key there.
        """

        def close(inner: Any) -> Any:
            if isinstance(inner, list):
                return list(map(close, inner))
            return self._closed(inner, definitions, names)

        if isinstance(part, bool):
            return part
        # llguidance takes a `oneOf` only if it can prove that no value fits two options, which it
        # cannot do through a `$ref`. A discriminator declares that.
        renamed = {"oneOf": "anyOf"} if "discriminator" in part else {}
        part = {renamed.get(key, key): value for key, value in part.items() if key not in _NOTES}
        match list(part.items()):
            case [("$ref", reference)]:
                if reference not in names:
                    self._branches(part)  # This fails for a `$ref` that only leads to itself.
                    names[reference] = f"d{len(names)}"
                    definitions[names[reference]] = close(self._target(reference))
                return {"$ref": f"#/$defs/{names[reference]}"}
            case [("allOf", [only])]:
                return close(only)
            case [("anyOf", options)]:
                return {"anyOf": close(options)}
        if any(key in part for key in _COMBINATORS):
            # Closed one by one, the members of an `allOf` would forbid each other's properties.
            options = [_merged(branch) for branch in self._branches(part)]
            for option in options:
                option["allOf"] = close(option["allOf"])
                option |= close({key: option[key] for key in _MERGED if key in option})
            return {"oneOf" if "oneOf" in part else "anyOf": options}
        closed, branch = dict(part), Branch((part,))
        for key in ("items", "prefixItems", "additionalProperties"):
            if key in part:
                closed[key] = close(part[key])
        if "patternProperties" in part:
            closed["patternProperties"] = {
                k: close(v) for k, v in part["patternProperties"].items()
            }
        if "properties" in part:
            closed["properties"] = {key: close(branch.of(key)) for key in branch.keys}
            closed.setdefault("additionalProperties", False)
        return closed


def _all_of(parts: list[Subschema]) -> Subschema:
    parts = [part for part in parts if part is not True]
    return {"allOf": parts} if parts else True


def _merged(branch: Branch) -> dict[str, Any]:
    """Returns a branch as one schema, with the properties of all its parts in one place."""
    rest = [{key: part[key] for key in part if key not in _MERGED} for part in branch.parts]
    merged: dict[str, Any] = {"allOf": rest}
    if "properties" in branch.keywords:
        merged["properties"] = {key: branch.of(key) for key in branch.keys}
    if others := branch.values_of("additionalProperties"):
        merged["additionalProperties"] = _all_of(others)
    return merged
