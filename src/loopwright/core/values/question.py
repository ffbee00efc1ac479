"""What a run asks a person."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from .approval import Approval
from .client import ClientResult

# The types of answer that a process without the flow's code knows, by their stored names.
_KNOWN: dict[str, Any] = {
    "str": str,
    "bool": bool,
    "int": int,
    "float": float,
    "Approval": Approval,
    "ClientResult": ClientResult,
}


@dataclass(frozen=True, slots=True)
class Question:
    """What a person is asked. Its `id` stays the same when a stored run resumes.

    `data` is whatever the asker attached (for an approval, the `ToolCall`), `returns` is the
    type of the answer, and `path` is the step that asks. After `expires`, it takes no answer.
    """

    id: str
    text: str
    data: Any = None
    returns: Any = field(default=str, repr=False)
    path: str = ""
    expires: datetime | None = None


def answer_type_name(returns: Any) -> str:
    return "Approval" if returns == Approval else getattr(returns, "__name__", "")


def answer_type(name: str) -> Any:
    """Return the type that has this stored name, or `Any`."""
    return _KNOWN.get(name, Any)
