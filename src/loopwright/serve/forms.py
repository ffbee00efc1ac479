"""A question as an MCP form, which may hold only flat fields of simple types."""

from __future__ import annotations

import json
from typing import Any

from mcp import types

from loopwright.stores import StoredQuestion

from .service import Refusal, answer_schema, is_approval

# All that the protocol allows in a field. The run checks the answer against the rest.
_OF_ANY = ("type", "title", "description", "default")
_OF_NUMBERS = (*_OF_ANY, "minimum", "maximum")
_KEYWORDS = {
    "string": (*_OF_ANY, "minLength", "maxLength", "format", "enum"),
    "number": _OF_NUMBERS,
    "integer": _OF_NUMBERS,
    "boolean": _OF_ANY,
}
_FORMATS = ("email", "uri", "date", "date-time")


class Form:
    """An object of simple fields is the form itself. Any other answer is the field `answer`."""

    def __init__(self, question: StoredQuestion) -> None:
        self._question = question
        self._is_approval = is_approval(question)
        schema: dict[str, Any]
        schema = {"type": "boolean"} if self._is_approval else answer_schema(question)
        fields = schema.get("properties", {})
        self._is_object = bool(fields) and all(map(_is_simple, fields.values()))
        self._is_json = not self._is_object and not _is_simple(schema)
        if self._is_json:
            schema = {"type": "string", "description": f"JSON that fits {json.dumps(schema)}"}
        if not self._is_object:
            schema = {"properties": {"answer": schema}, "required": ["answer"]}
        self.schema = {
            "type": "object",
            "properties": {name: _legal(field) for name, field in schema["properties"].items()},
            "required": schema.get("required", []),
        }

    def request(self) -> types.ElicitRequest:
        text = self._question.text
        return types.ElicitRequest(
            params=types.ElicitRequestFormParams(message=text, requested_schema=self.schema)
        )

    def is_given_up(self, response: types.ElicitResult) -> bool:
        """Say whether the run has no answer to go on with. To decline an approval is to say no."""
        is_no = response.action == "decline" and (
            self._is_approval or self._question.returns is bool
        )
        return response.action != "accept" and not is_no

    def answer(self, response: types.ElicitResult) -> Any:
        if response.action != "accept":
            return False
        content = response.content or {}
        answer: Any = content if self._is_object else content.get("answer")
        if self._is_json:
            try:
                answer = json.loads(answer)
            except (TypeError, ValueError, RecursionError):
                message = f"The answer to {self._question.id!r} must be a text that holds JSON."
                raise Refusal(422, "invalid_answer", message) from None
        return answer


def _is_simple(field: dict[str, Any]) -> bool:
    return isinstance(kind := field.get("type"), str) and kind in _KEYWORDS


def _legal(field: dict[str, Any]) -> dict[str, Any]:
    """Return a field in which whatever a form cannot say is told in its description."""
    allowed = _KEYWORDS[field["type"]]
    legal = {key: value for key, value in field.items() if key in allowed and value is not None}
    if legal.get("format") not in _FORMATS:
        legal.pop("format", None)
    if rest := {key: it for key, it in field.items() if key not in legal and it is not None}:
        legal["description"] = f"{legal.get('description', '')} {json.dumps(rest)}".lstrip()
    return legal
