"""What the commands that start a web server share: its address, its token and its shutdown."""

from __future__ import annotations

import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import click

from .exits import CommandError, on_signals
from .options import with_options

if TYPE_CHECKING:
    from starlette.types import ASGIApp

_GRACE = 5  # seconds that requests get to finish at shutdown


def address_options(port: int) -> Callable[[Any], Any]:
    """Add `--host`, `--port` and `--token`, which are the arguments of `Address`."""
    return with_options(
        click.option(
            "--host",
            default="127.0.0.1",
            show_default=True,
            help="An address other than loopback needs a token of your own.",
        ),
        click.option(
            "--port", type=click.IntRange(0, 65535), metavar="N", default=port, show_default=True
        ),
        click.option(
            "--token",
            envvar="LOOPWRIGHT_TOKEN",
            show_envvar=True,
            help="What clients must send. By default one is made up and printed.",
        ),
    )


class Address:
    """Where to listen. Make it before loading a flow, so that a mistake shows first."""

    def __init__(self, host: str, port: int, token: str | None) -> None:
        from ..serve.access import is_loopback

        if not (token or is_loopback(host)):
            raise CommandError(
                f"Other machines could reach {host}, and run the flow at your cost. "
                "Set LOOPWRIGHT_TOKEN, or leave --host out."
            )
        self._host = host
        self._port = port
        self._token = token

    @contextmanager
    def listen(self) -> Iterator[Site]:
        is_v6 = ":" in self._host
        try:
            family = socket.AF_INET6 if is_v6 else socket.AF_INET
            listener = socket.create_server((self._host, self._port), family=family)
        except OSError as error:
            raise CommandError(
                f"Cannot listen on {self._host}, port {self._port}: {error.strerror}. "
                "Choose another with --port."
            ) from None
        with listener:
            name = f"[{self._host}]" if is_v6 else self._host
            url = f"http://{name}:{listener.getsockname()[1]}/"
            yield Site(listener, url, self._token or secrets.token_hex(24), not self._token)


@dataclass(frozen=True)
class Site:
    """An open socket. Print the `token` only if it `is_made_up`: a given one stays out of logs."""

    listener: socket.socket
    url: str
    token: str = field(repr=False)
    is_made_up: bool

    def run(self, app: ASGIApp, *, origins: Sequence[str] = (), for_browsers: bool = False) -> None:
        """Serve until a signal comes, to those who pass the `AccessCheck`."""
        import uvicorn
        from starlette.middleware.cors import CORSMiddleware

        from ..serve.access import AccessCheck

        origins = [each.lower().rstrip("/") for each in origins]
        # With a token of the user's own, a proxy in front may pass on a public host name.
        app = AccessCheck(app, self.token, origins, self.is_made_up, for_browsers)
        anything: dict[str, Any] = {"allow_methods": ["*"], "allow_headers": ["*"]}
        app = CORSMiddleware(app, origins, expose_headers=["mcp-session-id"], **anything)
        server = uvicorn.Server(
            uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=_GRACE)
        )
        # uvicorn raises the signal again when it has stopped, which would skip closing the store.
        with on_signals(lambda number: server.handle_exit(number, None)):
            server.run([self.listener])
