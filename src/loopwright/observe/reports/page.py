"""A run as one HTML page."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from ...core.values.errors import ConfigError
from ...core.values.result import Result
from ..notebook import Page
from ..templates import render


@runtime_checkable
class Reportable(Protocol):
    """Makes its own page, as an `Evaluation` does."""

    def to_html(self) -> str: ...


def report(result: Result[Any] | Reportable, path: str | os.PathLike[str] | None = None) -> str:
    """Return the report of a run or an `Evaluation` as one HTML page, and write it to any `path`.

    The page has no scripts and loads nothing. It holds the steps' outputs and what models were
    sent, so share it as you would share those. Raises `ConfigError` without a `Result`, and
    `OSError` from writing.
    """
    if not isinstance(result, Result | Reportable):
        raise ConfigError(
            f"report() takes a Result, not {type(result).__name__}. Pass what call() returned, "
            "partial_result(error), `await read_result(run_id, store=store)` or an Evaluation."
        )
    page = render("run.html", result=result) if isinstance(result, Result) else result.to_html()
    if path is not None:
        Path(path).write_text(page, encoding="utf-8")
    return Page(page)
