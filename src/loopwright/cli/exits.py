"""How the command ends: its exit codes, its messages and its signals."""

from __future__ import annotations

import asyncio
import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

import click

from ..core.runtime.threads import EXIT_WAITER
from ..core.values.errors import AnswerError, ConfigError, ReplayError, UnknownRunError
from ..core.values.redaction import redact
from ..observe.formatting import escape_controls
from ..observe.status import Status
from .streams import show_warnings

FAILURE, MISUSE = 1, 2
CODES: dict[Status, int] = {"finished": 0, "paused": 3, "incomplete": 4}


class CommandError(click.ClickException):
    """Ends the command with one message."""

    def __init__(self, message: str, code: int = MISUSE) -> None:
        super().__init__(escape_controls(redact(message)))
        self.exit_code = code  # type: ignore[misc]


def exit_code_for(error: Exception | None) -> int:
    if error is None:
        return FAILURE
    from ..graph.errors import GraphInputError  # a command that succeeds may need no graph

    misuse = ConfigError | AnswerError | GraphInputError | ReplayError | UnknownRunError
    return MISUSE if isinstance(error, misuse) else FAILURE


def echo_stderr(text: str = "") -> None:
    """Write to standard error, which takes everything but the result."""
    click.echo(escape_controls(text), err=True)


def exit_process(
    code: int, earlier_threads: set[threading.Thread], signals: Sequence[int] = ()
) -> NoReturn:
    """Exit, even if an abandoned plain step is still running, for which Python would wait.

    But one whose result a stored run can keep is waited for, until the second of the `signals`.
    """
    threads = set(threading.enumerate()) - earlier_threads
    if len(signals) < 2 and any(thread.name == EXIT_WAITER for thread in threads):
        from ..core.journal.late_values import wait_for_late_writes

        sys.stdout.flush()
        with on_signals(partial(note_signal, list(signals))), show_warnings():
            wait_for_late_writes()
    for thread in threads:
        if thread.name in (EXIT_WAITER, "AnyIO worker thread") and not thread.daemon:
            thread.join(0.5)
            if thread.is_alive():
                atexit._run_exitfuncs()
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(code)
    raise click.exceptions.Exit(code)


@contextmanager
def on_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` for Ctrl-C and SIGTERM, unless the parent process had them ignored."""
    before = {
        number: signal.signal(number, lambda number, _: handler(number))
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def note_signal(signals: list[int], number: int) -> None:
    """Add a first signal to `signals`, and end the process at any other."""
    if signals:  # a step is blocking the loop, or will not let go
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    signals.append(number)


@contextmanager
def cancelled_by_signals(signals: list[int]) -> Iterator[None]:
    """Cancel this task at the first Ctrl-C or SIGTERM, and add its number to `signals`."""
    loop = asyncio.get_running_loop()
    task = asyncio.current_task()

    def interrupt(number: int) -> None:
        assert task is not None
        note_signal(signals, number)
        loop.call_soon_threadsafe(task.cancel)  # not abort(), which is final

    with on_signals(interrupt):
        yield
