"""The progress of a dataset: a bar on a terminal, and elsewhere a line now and then."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic

from ..datasets.runner import Runner
from ..observe.formatting import format_duration, format_usage
from .exits import echo_stderr

_SECONDS_BETWEEN_FRAMES, _SECONDS_BETWEEN_LINES = 0.1, 10.0


@contextmanager
def progress_bar(
    runner: Runner, noun: str, quiet: bool, knows_total: bool = True
) -> Iterator[None]:
    if quiet:
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True)
    show = echo_stderr
    pause = _SECONDS_BETWEEN_LINES
    with ExitStack() as stack:
        if sys.stderr.isatty() and not console.is_dumb_terminal:
            columns = BarColumn(bar_width=30), TextColumn("{task.description}", markup=False)
            bar = stack.enter_context(Progress(*columns, console=console, transient=True))
            task = bar.add_task("Reading the rows", total=None)
            pause = _SECONDS_BETWEEN_FRAMES

            def show(text: str = "") -> None:
                bar.update(task, description=text, total=runner.total, completed=runner.ended)

        stack.callback(asyncio.create_task(_follow(runner, noun, show, pause, knows_total)).cancel)
        yield


async def _follow(
    runner: Runner, noun: str, show: Callable[[str], None], pause: float, knows_total: bool
) -> None:
    while not runner.total:
        await asyncio.sleep(_SECONDS_BETWEEN_FRAMES)
    started = monotonic()
    while True:
        await asyncio.sleep(pause)
        parts = [f"{runner.ended:,} of {runner.total:,} {noun}", format_usage(runner.spent)]
        if runner.failed:
            parts.append(f"{runner.failed:,} failed")
        if runner.ended and knows_total:  # a tuning's grows with each stage
            left = (monotonic() - started) * (runner.total - runner.ended) / runner.ended
            parts.append(f"about {format_duration(max(round(left), 1))} left".replace(".0 s", " s"))
        show(", ".join(filter(None, parts)))
