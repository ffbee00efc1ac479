"""`loopwright ui`."""

from __future__ import annotations

import asyncio
import getpass
import threading
import webbrowser
from pathlib import Path
from urllib.parse import urlencode

import click

from ..exits import echo_stderr, exit_process
from ..listening import Address, address_options
from ..loading import load_applications, load_function
from ..options import check_store_folder, store_option, use_store
from ..streams import redirect_user_output


@click.command()
@click.argument("targets", metavar="FLOW...", nargs=-1)
@store_option()
@click.option(
    "--evaluations",
    metavar="FOLDER",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=".",
    help="Where saved evaluations are. By default, here.",
)
@click.option(
    "--options",
    metavar="app.py:function",
    help="Of a RunInfo: the call options for that run, such as its context or workspace.",
)
@click.option("--user", metavar="NAME", help="Who answers. By default, your login name.")
@click.option("--open", "opens", is_flag=True, help="Open it in your browser.")
@address_options(port=8400)
def ui(
    targets: tuple[str, ...],
    store: str,
    evaluations: Path,
    options: str | None,
    user: str | None,
    opens: bool,
    host: str,
    port: int,
    token: str | None,
) -> None:
    """Watch, inspect, approve and fork stored runs in a browser.

    With no FLOW it reads the store, and can answer, steer and abort. With flows it also starts,
    resumes and forks them, and supervises their runs. A bare app.py names all of its flows.
    """
    from ...serve import console_app
    from ...stores import open_store

    address = Address(host, port, token)
    threads = set(threading.enumerate())
    with redirect_user_output():
        flows = load_applications(targets)
        options_for = None if options is None else load_function(options, "function")
    check_store_folder(store)
    if not flows:  # a store that is not there can then only be a mistyped name
        use_store(store, lambda opened: opened.runs(limit=1))
    name = user or _login_name()
    with open_store(store) as opened:
        asyncio.run(opened.runs(limit=1))  # so that a bad store shows now
        app = console_app(
            opened,
            identify=lambda _: name,
            flows=flows,
            options=options_for,
            evaluations=evaluations,
        )
        with address.listen() as site, redirect_user_output():
            if flows:
                echo_stderr(f"Supervising {', '.join(flow.name for flow in flows)}")
            shown = site.token if site.is_made_up else "YOUR_TOKEN"
            echo_stderr(f"The console is at {site.url}?token={shown}")
            if opens:
                _open_in_browser(site.url, site.token)
            site.run(app, for_browsers=True)
            opened.close()  # here, where it can say what it waits for
    exit_process(0, threads)


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # as in a container whose user has no name
        return "local"


def _open_in_browser(url: str, token: str) -> None:
    # In a thread, since a browser in the terminal holds its caller until it is closed.
    link = f"{url}?{urlencode({'token': token})}"
    threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()
