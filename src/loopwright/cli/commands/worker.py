"""`loopwright worker`."""

from __future__ import annotations

import asyncio
import os
import threading
from typing import Any

import anyio
import click

from ...core.agents.base import BaseAgent
from ..exits import CommandError, echo_stderr, exit_process, on_signals
from ..loading import load_flows, load_function
from ..options import check_store_folder, opened_store, store_option
from ..streams import redirect_user_output
from ..workspace import workspace_of, workspace_options


@click.command()
@click.argument("targets", metavar="FLOW...", nargs=-1, required=True)
@store_option()
@click.option(
    "--temporal",
    metavar="HOST:PORT",
    help="Serve Temporal. So does TEMPORAL_ADDRESS, or any of its own settings.",
)
@click.option("--task-queue", metavar="NAME", help="On Temporal; loopwright by default.")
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
@click.option("--once", is_flag=True, help="Without Temporal: stop when no run is due.")
@click.option(
    "--options",
    metavar="app.py:function",
    help="Without Temporal: a function of a RunInfo that gives call options, such as a context.",
)
@workspace_options
def worker(targets: tuple[str, ...], store: str, **settings: Any) -> None:
    """Keep the stored runs of these flows going.

    It resumes those that were killed, are due, were answered or were submitted. Given Temporal,
    it serves the flows to that instead, each under its name.

    Ctrl-C or SIGTERM shuts it down gracefully, and a second one skips the grace period.
    """
    threads = set(threading.enumerate())
    signals: list[int] = []
    once, function = settings.pop("once"), settings.pop("options")
    workspace = workspace_of(*map(settings.pop, ("workspace", "protect", "setup")))
    if function and workspace:
        raise CommandError("Leave out --workspace, and have the --options function give it.")
    with redirect_user_output():
        flows = load_flows(targets)
        if not (settings["temporal"] or settings["task_queue"] or _is_temporal_configured()):
            check_store_folder(store)
            limits = settings["concurrency"], settings["grace"]
            options = load_function(function, "function") if function else {"workspace": workspace}
            asyncio.run(_supervise(flows, store, *limits, once, options, signals))
        elif once or workspace or function:
            option = "--once" if once else "--workspace" if workspace else "--options"
            raise CommandError(f"{option} is for a worker without Temporal. Leave out one of them.")
        else:
            settings["task_queue"] = settings["task_queue"] or "loopwright"
            asyncio.run(_serve(flows, store, settings, signals))
    exit_process(0, threads, signals)


def _is_temporal_configured() -> bool:
    """Say whether Temporal's environment variables or its settings file name a server."""
    if os.environ.get("TEMPORAL_ADDRESS"):
        return True
    try:
        from temporalio.envconfig import ClientConfig
    except ImportError:
        return False
    return bool(ClientConfig.load_client_connect_config().get("target_host"))


async def _supervise(
    flows: list[BaseAgent[Any, Any]],
    location: str,
    concurrency: int,
    grace: float,
    once: bool,
    options: Any,
    signals: list[int],
) -> None:
    from ...core.agents.supervisor import Supervisor

    async with opened_store(location) as store:
        assert store is not None
        supervisor = Supervisor(flows, store=store, options=options, concurrency=concurrency)
        loop = asyncio.get_running_loop()
        scope = anyio.CancelScope()

        def stop() -> None:
            supervisor.stop()
            scope.deadline = loop.time() + (grace if len(signals) == 1 else 0)

        def on_signal(number: int) -> None:
            signals.append(number)
            loop.call_soon_threadsafe(stop)

        with on_signals(on_signal), scope:
            echo_stderr(f"Supervising {', '.join(flow.name for flow in flows)}, without Temporal")
            await supervisor.run(once=once)
    echo_stderr("Stopped")


async def _serve(
    flows: list[BaseAgent[Any, Any]], location: str, settings: dict[str, Any], signals: list[int]
) -> None:
    from ...temporal import Worker

    async with opened_store(location) as store:
        assert store is not None
        server = Worker(flows, store=store, **settings)

        def on_signal(number: int) -> None:
            signals.append(number)
            server.stop()

        with on_signals(on_signal):
            async with server:
                names = ", ".join(flow.name for flow in flows)
                echo_stderr(f"Serving {names} on the task queue {settings['task_queue']}")
                await server.wait()
    echo_stderr("Stopped")
