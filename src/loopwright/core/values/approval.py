"""Saying yes or no: to a tool call, or to a text that a guard checks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .value import Value

# Without this, the JSON answer {"amount": 30} would be read as Allow(), and approve the old amount.
_NO_OTHER_FIELDS = {"extra": "forbid"}


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Allow(Value):
    """No objection. Another permission's `Deny` still wins.

    As the answer to an editable approval, `args` replaces the arguments that it names.
    """

    args: dict[str, Any] | None = None

    __pydantic_config__ = _NO_OTHER_FIELDS


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Deny(Value):
    """The tool call must not run, or the text must not pass a `Guard`.

    A model is told the `reason` for which its call was denied, and `stop` also ends its loop.
    """

    reason: str
    stop: bool = False

    __pydantic_config__ = _NO_OTHER_FIELDS


Approval = bool | Allow | Deny
"""The type of the answer to an editable approval."""
