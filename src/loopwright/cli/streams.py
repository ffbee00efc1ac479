"""Keeps standard output for the result, and sends everything else to standard error."""

from __future__ import annotations

import json
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from ..core.values.redaction import redact
from ..core.values.warnings import LoopwrightWarning
from ..observe.formatting import escape_controls


def print_result(text: str) -> None:
    """Write a result: with control codes escaped on a terminal, and elsewhere as plain UTF-8."""
    terminal = sys.stdout.isatty()
    text = (escape_controls(text) if terminal else text).removesuffix("\n") + "\n"
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding if terminal else "utf-8", "replace"))
    sys.stdout.buffer.flush()


def print_json(value: Any) -> None:
    print_result(json.dumps(value, indent=2))


@contextmanager
def redirect_user_output() -> Iterator[None]:
    """Send what the flow and its child processes print, and our warnings, to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr), show_warnings():
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def show_warnings() -> Iterator[None]:
    """Write our warnings, and what we log as a warning or worse, to standard error."""
    logger = logging.getLogger("loopwright")
    handler = _LogHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with _plain_warnings():
            yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Show a `LoopwrightWarning` without a file and line, which would be the event loop's."""
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
        if issubclass(category, LoopwrightWarning):
            print(escape_controls(f"Warning: {message}"), file=sys.stderr)
        else:
            usual(message, category, *rest, **named)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers:  # the application shows them itself
            return
        text = f"Warning: {record.getMessage()}"
        if record.exc_info and (error := record.exc_info[1]) is not None:
            text += "\n" + redact(_short_traceback(error))
        print(escape_controls(text), file=sys.stderr)


def _short_traceback(error: BaseException) -> str:
    """Return an error with its causes and notes, without the library's frames above the step."""
    from .loading import user_frames

    shown = traceback.TracebackException.from_exception(error)
    shown.stack = traceback.StackSummary.from_list(user_frames(error))
    return "".join(shown.format()).rstrip("\n")
