"""The regular expressions in a server's schemas that only JavaScript can read."""

from __future__ import annotations

import json
import re
from typing import Any

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")


def describe_foreign_patterns(schema: Any) -> None:
    r"""Move each pattern that Python cannot compile, such as `\p{L}`, into the description.

    Patterns are written for JavaScript. The model still reads these, and the server checks them.
    """
    if isinstance(schema, list):
        for each in schema:
            describe_foreign_patterns(each)
    elif isinstance(schema, dict):
        notes = []
        if _is_foreign(schema.get("pattern")):
            notes.append(f"It must match /{schema.pop('pattern')}/.")
        keyed = schema.get("patternProperties")
        for pattern in list(filter(_is_foreign, keyed)) if isinstance(keyed, dict) else ():
            notes.append(f"Keys that match /{pattern}/ take {json.dumps(keyed.pop(pattern))}.")  # type: ignore[union-attr]
            schema.pop("additionalProperties", None)
        if notes:
            schema["description"] = f"{schema.get('description', '')} {' '.join(notes)}".strip()
        for key, inner in schema.items():
            if key in _SCHEMA_MAPS and isinstance(inner, dict):
                describe_foreign_patterns(list(inner.values()))
            elif key not in ("const", "default", "enum", "examples"):
                describe_foreign_patterns(inner)


def _is_foreign(pattern: Any) -> bool:
    try:
        re.compile(pattern if isinstance(pattern, str) else "")
    except (re.error, OverflowError):
        return True
    return False
