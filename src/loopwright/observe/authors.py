"""Who wrote a call's output."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..core.values.result import Result
from .formatting import format_author


def lineage(call: Result[Any] | None) -> Iterator[Result[Any]]:
    """Yield a call, the step whose output it passed on, and so on down to the one that wrote it."""
    while call is not None:
        yield call
        call = call.source


def author(call: Result[Any]) -> str:
    *_, writer = lineage(call)
    return format_author(writer.name, writer.model)
