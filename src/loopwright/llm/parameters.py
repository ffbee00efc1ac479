"""A tool's parameters: their schema for the model, and the checking of what it sends."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import lru_cache, partial
from inspect import Parameter, signature
from types import EllipsisType, NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from ..core.values.errors import ConfigError
from ..core.values.hints import resolve
from ..core.values.snapshot import legible
from ..core.values.text import to_plain
from .context import CallContext, ContextParameter
from .docstrings import documentation
from .errors import Invalid, ToolError
from .lenient import validated
from .schema import invalid, schema_of
from .state import State
from .toolbox import Arguments

_SCALARS = (str, int, float, bool, NoneType, EllipsisType, Any)
_to_json = json.JSONEncoder(default=to_plain).encode


class ToolParameters:
    """Built from `{name: (type, default)}`, where `...` stands for no default."""

    def __init__(self, tool: str, fields: Mapping[str, tuple[Any, Any]], docs: Mapping[str, str]):
        from pydantic import PydanticUserError

        self._names = list(fields)
        try:
            self._adapter, self.schema = _described(fields)
        except (PydanticUserError, TypeError):
            for name, field in fields.items():
                try:
                    _described({name: field})
                except (PydanticUserError, TypeError) as error:
                    raise ConfigError(
                        f"The parameter {name!r} of the tool {tool!r} has the type {field[0]!r}, "
                        "which a model cannot write as JSON. Use a type that pydantic can read, "
                        "bind the value with functools.partial, or annotate it as Context[...] "
                        "and pass it as context=."
                    ) from error
            raise
        del self.schema["title"]
        for name, described in self.schema["properties"].items():
            if docs.get(name):
                described.setdefault("description", docs[name])

    def check(self, args: Mapping[str, Any]) -> Arguments:
        """Return fresh arguments, converted and with their defaults, or raise `ToolError`."""
        try:
            checked, args = validated(self._validate, args)
        except Invalid as why:
            raise ToolError(f"The arguments are invalid: {why}.") from None
        values = {name: getattr(checked, f"#{n}") for n, name in enumerate(self._names)}
        # pydantic ignores, rather than forbids, a key that is the inner name of a field.
        if unknown := args.keys() - values.keys():
            raise ToolError(f"The arguments are invalid: there is no {min(unknown)!r}.")
        shown = {}
        for name, value in values.items():
            # A lazy `Iterable` cannot be read without using it up, so it is shown as it was sent.
            tree, is_whole = legible(value)
            shown[name] = tree if is_whole else args.get(name)
        return Arguments(values, to_plain(shown))

    def _validate(self, args: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
        text = _to_json(args)
        try:  # by name too, because `shown` names an aliased field so, and must pass again
            return self._adapter.validate_json(text, by_name=True), args
        except ValueError as error:
            from pydantic import ValidationError  # not before, as that would slow every call

            if not isinstance(error, ValidationError):
                raise
            raise invalid(error) from None


def _described(fields: Mapping[str, tuple[Any, Any]]) -> tuple[Any, dict[str, Any]]:
    """Return the adapter that checks these parameters, and a schema of the caller's own.

    Building them is most of the cost of an agent, and a service may build one for each request.
    Only scalars are shared: other types can be equal and yet differ, as unions do in their order.
    """
    if all(_is_scalar(hint) and _is_scalar(type(default)) for hint, default in fields.values()):
        # The default's text tells 1 from 1.0 and from True.
        key = tuple((name, field, repr(field[1])) for name, field in fields.items())
        adapter, schema = _build_once(key)
        return adapter, deepcopy(schema)
    return _build(fields)


def _is_scalar(hint: Any) -> bool:
    return any(hint is each for each in _SCALARS)


@lru_cache(maxsize=256)
def _build_once(key: tuple[tuple[str, tuple[Any, Any], str], ...]) -> tuple[Any, dict[str, Any]]:
    return _build({name: field for name, field, _ in key})


def _build(fields: Mapping[str, tuple[Any, Any]]) -> tuple[Any, dict[str, Any]]:
    from pydantic import ConfigDict, Field, TypeAdapter, create_model

    # By alias, because a parameter may be called "json", "_id" or "model_config".
    aliased: dict[str, Any] = {
        f"#{n}": (Annotated[hint, Field(alias=name)], default)
        for n, (name, (hint, default)) in enumerate(fields.items())
    }
    config = ConfigDict(extra="forbid", allow_inf_nan=False)  # "NaN" passes every limit
    adapter = TypeAdapter(create_model("Arguments", __config__=config, **aliased))
    return adapter, schema_of(adapter)


class Signature:
    """What a function's hints and docstring say, and how to call it with a model's arguments."""

    def __init__(self, tool: str, function: Callable[..., Any]) -> None:
        self.description, docs = documentation(function)
        try:
            found = signature(function).parameters
        except (ValueError, NameError) as error:
            raise ConfigError(
                f"The parameters of the tool {tool!r} cannot be read ({error}). "
                "Wrap it in a function with type hints."
            ) from None
        bound = function.keywords if isinstance(function, partial) else {}
        fields: dict[str, tuple[Any, Any]] = {}
        self.supplied: dict[str, type] = {}  # the parameters that the model does not see
        self.contexts: list[ContextParameter] = []
        self._defaults: dict[str, Any] = {}  # of those, for a call that has no context
        self._positional = [name for name, p in found.items() if p.kind is p.POSITIONAL_ONLY]
        for name, parameter in found.items():
            if name in bound:  # the application chose it, so the model must not
                continue
            hint = _hint(tool, function, parameter)
            if _is_state(hint):
                self.supplied[name] = State
            elif wanted := ContextParameter.of(parameter, hint):
                self.supplied[name] = CallContext
                self.contexts.append(wanted)
                if parameter.default is not Parameter.empty:
                    self._defaults[name] = parameter.default
            else:
                default = parameter.default
                fields[name] = (hint, ... if default is Parameter.empty else default)
        self.parameters = ToolParameters(tool, fields, docs)

    def bind(
        self, values: dict[str, Any], supplied: Mapping[type, object]
    ) -> tuple[list[Any], dict[str, Any]]:
        named = values | {name: supplied[kind] for name, kind in self.supplied.items()}
        if supplied[CallContext] is None:
            named |= self._defaults
        return [named.pop(name) for name in self._positional], named


def _hint(tool: str, function: Any, parameter: Parameter) -> Any:
    name = parameter.name
    written = parameter.annotation
    if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
        raise ConfigError(
            f"The tool {tool!r} takes any number of arguments as {name!r}, which has no schema. "
            "Name each parameter, or take one list or dict."
        )
    if written is Parameter.empty:
        return Any
    hint = resolve(function, written)
    if hint is Any and not str(written).endswith("Any"):
        raise ConfigError(
            f"The type {written!r} of the parameter {name!r} of the tool {tool!r} cannot be "
            "found. Define or import it at the top of the module, outside TYPE_CHECKING."
        )
    return hint


def _is_state(hint: Any) -> bool:
    return hint is State or (get_origin(hint) in (Union, UnionType) and State in get_args(hint))
