"""`loopwright worker`."""

from __future__ import annotations

import asyncio
import threading
from typing import Any

import click

from ...core.agents.base import BaseAgent
from ..exits import echo_stderr, exit_process, on_signals
from ..loading import load_flows
from ..options import store_option
from ..streams import redirect_user_output


@click.command()
@click.argument("targets", metavar="FLOW...", nargs=-1, required=True)
@store_option()
@click.option(
    "--temporal",
    metavar="HOST:PORT",
    help="By default Temporal's own settings apply, such as TEMPORAL_ADDRESS.",
)
@click.option("--task-queue", metavar="NAME", default="loopwright", show_default=True)
@click.option(
    "--concurrency",
    type=click.IntRange(1),
    metavar="N",
    default=100,
    show_default=True,
    help="The most runs at once.",
)
@click.option(
    "--grace",
    type=click.FloatRange(0),
    metavar="SECONDS",
    default=10,
    show_default=True,
    help="How long runs get to finish at shutdown, before they are handed on.",
)
def worker(targets: tuple[str, ...], store: str, **settings: Any) -> None:
    """Serve flows to Temporal, each under its name.

    Ctrl-C or SIGTERM shuts it down gracefully, and a second one skips the grace period.
    """
    threads = set(threading.enumerate())
    with redirect_user_output():
        asyncio.run(_serve(load_flows(targets), store, settings))
    exit_process(0, threads)


async def _serve(flows: list[BaseAgent[Any, Any]], location: str, settings: dict[str, Any]) -> None:
    from ...stores import open_store
    from ...temporal import Worker

    async with open_store(location) as store:
        server = Worker(flows, store=store, **settings)
        with on_signals(lambda _: server.stop()):
            async with server:
                names = ", ".join(flow.name for flow in flows)
                echo_stderr(f"Serving {names} on the task queue {settings['task_queue']}")
                await server.wait()
    echo_stderr("Stopped")
