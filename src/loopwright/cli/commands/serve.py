"""`loopwright serve`."""

from __future__ import annotations

import asyncio
import threading
from typing import TYPE_CHECKING, Any

import click

from ..exits import echo_stderr, exit_process
from ..listening import Address, address_options
from ..loading import load_flow, load_function
from ..options import spending_options, store_file, store_option, take_spending
from ..streams import redirect_user_output, show_warnings
from ..workspace import workspace_of, workspace_options

if TYPE_CHECKING:
    from starlette.applications import Starlette


_RULES = {"all": lambda _: True, "none": lambda _: False}


@click.command()
@click.argument("target", metavar="FLOW")
@store_option(required=False)
@click.option("--mcp", is_flag=True, help="Serve an MCP tool at /mcp, in place of AG-UI.")
@click.option("--stdio", is_flag=True, help="Serve an MCP tool on standard input and output.")
@address_options(8000)
@click.option(
    "--allow-origin",
    "origins",
    metavar="URL",
    multiple=True,
    help="A site whose pages may call it, such as http://localhost:3000.",
)
@click.option(
    "--user",
    default="local",
    show_default=True,
    help="Whom every request is from. The flow gets it as its context.",
)
@click.option(
    "--may-answer",
    metavar="all|none|app.py:function",
    help="Which questions the client may see and answer. A flow with ask_first needs it.",
)
@click.option(
    "--client-tool",
    "client_tools",
    metavar="PATTERN",
    multiple=True,
    help="A tool of the front end's that models may call, such as 'show_*'.",
)
@click.option(
    "--on-disconnect",
    type=click.Choice(["cancel", "continue"]),
    default="cancel",
    show_default=True,
    help="What becomes of a run whose client leaves.",
)
@spending_options
@workspace_options
def serve(
    target: str,
    store: str | None,
    mcp: bool,
    stdio: bool,
    host: str,
    port: int,
    token: str | None,
    origins: tuple[str, ...],
    user: str,
    may_answer: str | None,
    **settings: Any,
) -> None:
    """Serve a flow to a chat front end over AG-UI, or to another agent over MCP.

    It also resumes the flow's runs that were killed, are due or were answered. A budget is for
    each run. Without --store, runs and conversations are kept in loopwright.db.
    """
    from ...serve import agui_app, mcp_server
    from ...stores import open_store

    if (mcp or stdio) and (settings["client_tools"] or settings["on_disconnect"] != "cancel"):
        raise click.UsageError(
            "--client-tool and --on-disconnect are for AG-UI. Drop them, or --mcp and --stdio."
        )
    address = None if stdio else Address(host, port, token)
    workspace = workspace_of(*map(settings.pop, ("workspace", "protect", "setup")))
    options = take_spending(settings) | {"context": user, "workspace": workspace}
    threads = set(threading.enumerate())
    with redirect_user_output():
        flow = load_flow(target)
        rule = may_answer and (_RULES.get(may_answer) or load_function(may_answer, "function"))
    with open_store(location := store or "loopwright.db") as opened:
        shared: dict[str, Any] = {"store": opened, "may_answer": rule or None}
        # A run that the supervisor resumes may be that of a server with another --user.
        shared["options"] = lambda whose: options | ({} if stdio else {"context": whose})
        app: Starlette
        if mcp or stdio:
            tools = mcp_server(flow, **shared)
            # With host="", the SDK leaves Host and Origin to our own check.
            app = tools.http_app(identify=lambda _: user, host="")
        else:
            app = agui_app(flow, **shared, **settings, identify=lambda _: user)
        asyncio.run(opened.runs(limit=1))  # so that a bad store shows now
        if file := store_file(location):
            echo_stderr(f"Runs and conversations are kept in {file.resolve()}")
        if address is None:
            with show_warnings():
                asyncio.run(tools.run_stdio())
        else:
            with address.listen() as site, redirect_user_output():
                protocol, path = ("MCP", "mcp") if mcp else ("AG-UI", "")
                echo_stderr(f"Serving {flow.name} over {protocol} at {site.url}{path}")
                if site.is_made_up:
                    echo_stderr(f"Clients must send the header  Authorization: Bearer {site.token}")
                site.run(app, origins=origins)
                opened.close()  # here, where it can say what it waits for
    exit_process(0, threads)
