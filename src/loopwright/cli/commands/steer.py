"""`loopwright send` and `abort`, which reach a stored run from outside its process."""

from __future__ import annotations

import click

from ...core.journal.inbox import send_to
from ...core.journal.store import Store
from ..exits import echo_stderr
from ..options import store_option, use_store


@click.command()
@click.argument("run_id")
@click.argument("message")
@store_option()
def send(run_id: str, message: str, store: str) -> None:
    """Send a message to a stored run that is at work or paused."""
    use_store(store, lambda opened: send_to(opened, run_id, message))
    echo_stderr("Sent. The run takes it before its next cycle or turn, once it is running.")


@click.command()
@click.argument("run_id")
@store_option()
def abort(run_id: str, store: str) -> None:
    """End a stored run for good, even one that is at work. It cannot be resumed."""

    async def end(opened: Store) -> str:
        await opened.abort(run_id)
        return (await opened.run(run_id)).status

    is_aborted = use_store(store, end) == "aborted"
    echo_stderr("Aborted." if is_aborted else "The run has already finished, and stays so.")
