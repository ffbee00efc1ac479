"""Values as fields of a form, and back: a flow's parameters, a tool's arguments and answers."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..service import Refusal


@dataclass(frozen=True)
class Field:
    """A value that a person may edit. A text is typed as it is, and anything else as JSON."""

    name: str
    value: Any

    @property
    def is_text(self) -> bool:
        """One with invisible characters is shown as JSON, so that they are seen and kept."""
        return isinstance(self.value, str) and visible(self.value) == self.value

    @property
    def text(self) -> str:
        if self.is_text or self.value is None:
            return self.value or ""
        text = json.dumps(self.value, ensure_ascii=False)
        if len(text) > 60:
            text = json.dumps(self.value, ensure_ascii=False, indent=2)
        return "".join(each if _is_seen(each) else json.dumps(each)[1:-1] for each in text)

    @property
    def rows(self) -> int:
        return min(sum(len(line) // 90 + 1 for line in self.text.split("\n")), 16)

    def read(self, typed: str) -> Any:
        if self.is_text:
            return typed
        if not typed.strip():
            return None
        if self.value is None:  # which says nothing of the type
            return json_or_text(typed)
        return from_json(typed, self.name, like=self.value)


def edits(fields: Iterable[Field], form: Mapping[str, str]) -> dict[str, Any]:
    """Return the values that were changed, by name. A form knows a field by that name as JSON."""
    changed = {}
    for field in fields:
        typed = form.get(json.dumps(field.name), field.text)
        if typed != field.text:
            changed[field.name] = field.read(typed)
    return changed


def from_json(typed: str, name: str, *, like: Any = None) -> Any:
    try:
        return json.loads(typed, parse_constant=int)  # which refuses NaN
    except (ValueError, RecursionError):
        kinds = {bool: "true or false", int: "a number", float: "a number, such as 12.5"}
        kind = kinds.get(type(like), 'JSON, with each text in "straight quotes"')
        raise Refusal(400, "invalid", f"{name} takes {kind}, not {typed[:60]!r}.") from None


def json_or_text(typed: str) -> Any:
    try:
        return from_json(typed, "")
    except Refusal:
        return typed


def visible(text: str) -> str:
    """Spell out every unprintable character: an approver must see zero-width ones too."""
    return "".join(each if _is_seen(each) else ascii(each)[1:-1] for each in text)


def _is_seen(character: str) -> bool:
    return character.isprintable() or character in "\n\t"
