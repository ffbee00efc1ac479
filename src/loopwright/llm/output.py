"""An agent's `output_type`: the schema that the model is given, and the reading of its reply."""

from __future__ import annotations

import json
import re
from typing import Any

from ..core.journal.format.codec import Codec
from ..core.values.errors import ConfigError
from .errors import Invalid

_FENCED = re.compile(r"^```\w*[ \t]*\r?\n(.*?)^```", re.DOTALL | re.MULTILINE)
_OPENING = re.compile(r"[{\[]")


class OutputType:
    def __init__(self, hint: Any) -> None:
        self.hint = hint
        self.name = hint.__name__ if isinstance(hint, type) else repr(hint)
        self.codec = Codec(lambda: hint)
        self.schema: dict[str, Any] | None = None
        self._wrapped = False
        if hint is not str:
            self._describe()

    def _describe(self) -> None:
        from pydantic import PydanticUserError, TypeAdapter

        from .schema import schema_of

        try:
            if self.hint is None or isinstance(self.hint, str | dict | list):
                raise TypeError  # pydantic would take some of these for a type
            self._adapter: TypeAdapter[Any] = TypeAdapter(self.hint)
            schema = schema_of(self._adapter)
        except (PydanticUserError, TypeError) as error:
            raise ConfigError(
                f"output_type must be a type that pydantic can read from JSON, not {self.name}. "
                "Use str, a dataclass, a pydantic model, or a type such as list[int]."
            ) from error
        self._wrapped = schema.get("type") != "object"  # providers take only objects
        if self._wrapped:
            shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            schema = {"type": "object", "properties": {"value": schema}, "required": ["value"]}
            schema |= shared
        self.schema = schema

    def read(self, text: str) -> Any:
        """Return the value in a reply, or raise `Invalid`. Only a misfit is read leniently."""
        if self.schema is None:
            return text
        try:
            return self._validate(self._json_in(text.strip()))
        except Invalid as misfit:
            from .lenient import parse, validated

            try:
                value = parse(text)
            except ValueError:
                raise misfit from None
        # Some models wrap an object too, and some leave out the wrapper that was asked for.
        is_field = not self._wrapped and "value" in self.schema.get("properties", ["value"])
        value = value if is_field else _unwrapped(value)
        return validated(lambda each: self._validate(json.dumps(each)), value)

    def read_so_far(self, text: str) -> Any:
        """Return the plain JSON value that an unfinished reply has so far, or `...` for none."""
        from pydantic_core import from_json

        if (opening := _OPENING.search(text)) is None:
            return ...
        text = text[opening.start() :].rstrip("0123456789.-")  # 7 may yet become 700,000
        try:
            value = from_json(text.encode(), allow_partial="trailing-strings", allow_inf_nan=False)
        except ValueError:
            return ...
        if not self._wrapped:
            return value
        return ... if value == {} else _unwrapped(value)

    def _validate(self, text: str) -> Any:
        from pydantic import ValidationError

        try:
            return self._adapter.validate_json(text)
        except ValidationError as error:
            from .schema import invalid

            raise invalid(error) from None

    def _json_in(self, text: str) -> str:
        """Return the JSON of the type itself, with no code fence and no wrapper."""
        fenced = _FENCED.findall(text)
        text = fenced[0] if len(fenced) == 1 else text
        if not self._wrapped:
            return text
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return text if text.startswith(("{", "[", '"')) else json.dumps(text)
        return text if (inner := _unwrapped(value)) is value else json.dumps(inner)


def _unwrapped(value: Any) -> Any:
    return value["value"] if isinstance(value, dict) and value.keys() == {"value"} else value
