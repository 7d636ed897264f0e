"""Shows a typed function to a model as a tool, and checks the arguments that the model writes."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar, get_type_hints

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from jaxagents.text.fences import unfenced
from jaxagents.types.errors import ActionError, UserError, unknown

F = TypeVar("F", bound=Callable[..., Any])

_INJECTED = ("team", "task")


def checked_by(check: Callable[..., Any]) -> Callable[[F], F]:
    """Returns a decorator that lets `check` refuse a tool's options when a run starts."""

    def mark(function: F) -> F:
        function.check = check  # type: ignore[attr-defined]
        return function

    return mark


class Tool:
    """A Tool is a function that a model may call, described by its signature and docstring.

    Parameters named `team` and `task` are filled in by the library. Keyword-only ones are the
    user's settings, from `tool_options`. The model writes the rest.

    Attributes:
        name: The function's name.
        function: The function, with the user's settings bound.
        injected: Which of `team` and `task` it takes.
        text_parameter: If the model writes just one string, that parameter's name. The tool's
            arguments are then plain text, not JSON.
        description: The signature that the model sees, and the docstring.
        docstring: The docstring alone.
        purpose: The first line of the docstring.
    """

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self.name: str = getattr(function, "__name__", "")
        doc = inspect.getdoc(function)
        if not self.name.isidentifier() or not doc:
            raise UserError(f"The tool {function!r} needs a name and a docstring.")
        parameters = inspect.signature(function).parameters.values()
        settings = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
        prefix = f"tool_options.{self.name}."
        for name in options.keys() - settings.keys():
            raise unknown("config key", prefix + name, [prefix + known for known in settings])
        for name in settings.keys() - options.keys() - set(_INJECTED):
            if settings[name].default is inspect.Parameter.empty:
                raise UserError(f"The tool {self.name} needs {prefix}{name}.")
        self.function = partial(function, **options)
        self.injected = [p.name for p in parameters if p.name in _INJECTED]
        if "team" in self.injected and not inspect.iscoroutinefunction(function):
            raise UserError(f"The tool {self.name} takes `team`, so it must be `async def`.")
        written = [p for p in parameters if p.name not in (*_INJECTED, *settings)]
        self._arguments, hints = _model_of(function, written)
        self.text_parameter = written[0].name if hints == [str] else ""
        shown = [p.replace(annotation=hint) for p, hint in zip(written, hints, strict=True)]
        self.description = f"{self.name}{inspect.Signature(shown)}: {doc}".replace("typing.", "")
        self.docstring = doc
        self.purpose = doc.partition("\n")[0]
        if check := getattr(function, "check", None):  # The decorator `checked_by` sets it.
            check(**options)

    @cached_property
    def schema(self) -> dict[str, Any]:
        """Returns the JSON schema of the arguments that the model writes."""
        return self._arguments.model_json_schema(schema_generator=_WithoutTitles)

    def parse(self, text: str) -> dict[str, Any]:
        """Returns the keyword arguments in a model's text. Bad ones raise `ActionError`."""
        if self.text_parameter:
            if not text.strip():
                raise ActionError(f"{self.text_parameter} is empty")
            return {self.text_parameter: text.strip()}
        try:
            written, _ = json.JSONDecoder().raw_decode(unfenced(text, "json").strip() or "{}")
        except (ValueError, RecursionError):
            raise ActionError("the arguments are not a JSON object") from None
        return self.checked(written)

    def checked(self, written: Any) -> dict[str, Any]:
        """Returns a model's arguments in their declared types. Bad ones raise `ActionError`."""
        try:
            checked = self._arguments.model_validate(written)
        except pydantic.ValidationError as error:
            causes = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ActionError("; ".join(causes)) from None
        fields = self._arguments.model_fields
        return {field.alias: getattr(checked, name) for name, field in fields.items()}


class _WithoutTitles(GenerateJsonSchema):
    """Leaves out the titles that pydantic makes of names, which would only lengthen a prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _model_of(function: Callable, written: list[inspect.Parameter]) -> tuple[Any, list[Any]]:
    """Returns a pydantic model of the parameters that the model writes, and their type hints."""
    problem = f"The tool {function.__name__} needs a name and a plain type for each parameter"
    if any(parameter.kind is not parameter.POSITIONAL_OR_KEYWORD for parameter in written):
        raise UserError(f"{problem}.")
    try:
        hints = [get_type_hints(function, include_extras=True)[p.name] for p in written]
        fields: dict[str, Any] = {}
        for index, parameter in enumerate(written):
            default = ... if parameter.default is parameter.empty else parameter.default
            # Its name is an alias, as a parameter may have a name that pydantic keeps for itself.
            fields[f"p{index}"] = (hints[index], pydantic.Field(default, alias=parameter.name))
        strict = pydantic.ConfigDict(extra="forbid")
        return pydantic.create_model(function.__name__, __config__=strict, **fields), hints
    except (KeyError, NameError, pydantic.PydanticUserError) as error:
        raise UserError(f"{problem}: {str(error).partition('. ')[0]}") from error
