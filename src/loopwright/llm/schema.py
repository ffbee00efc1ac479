"""JSON Schemas and validation errors, in the form that a model reads best."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

from .errors import Invalid

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

_MOST_PROBLEMS = 10


def schema_of(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    """Return a type's schema. Raises `PydanticUserError` if it can have none."""
    return adapter.json_schema(schema_generator=_generator())


@cache
def _generator() -> Any:
    from pydantic.json_schema import GenerateJsonSchema

    class Terse(GenerateJsonSchema):
        ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False  # a title only repeats the name, at a price in every request

    return Terse


def invalid(error: ValidationError) -> Invalid:
    """Say what is wrong and where, without quoting the input back."""
    errors = error.errors()
    found = [
        f"{'.'.join(map(str, each['loc']))}: {each['msg']}" if each["loc"] else each["msg"]
        for each in errors
    ]
    more = len(found) - _MOST_PROBLEMS
    why = "; ".join(found[:_MOST_PROBLEMS]) + (f"; and {more} more" if more > 0 else "")
    return Invalid(why, (each["loc"] for each in errors if each["type"].endswith("_type")))
