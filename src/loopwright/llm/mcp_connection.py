"""A connection to an MCP server, which outlasts the server's restarts.

The invariant is that a request is sent again only if the server has said that it did not act on
it. One that was under way when the server went away may have had its effect, so it fails.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ..core.runtime.semaphore import Semaphore
from .errors import MCPServerError
from .mcp_session import Query, ServerAddress, Session, SessionLost


class Connection:
    """Opens a session whenever the last one is over. It lasts until all its users release it."""

    def __init__(self, address: ServerAddress, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._users = 0
        self._sessions: list[Session] = []  # the last is in use; others still await answers
        self._opening = Semaphore(1)

    async def borrow(self) -> Connection:
        """Return the connection with a session open, for the caller to release."""
        self._users += 1
        try:
            await self._open_session()
        except BaseException:
            await self.release()
            raise
        return self

    async def release(self) -> None:
        """Close it, unless another user still holds it."""
        self._users -= 1
        while not self._users and self._sessions:
            await self._sessions.pop().close()

    @property
    def session(self) -> Session:
        """The latest session, with what the server said of itself then."""
        return self._sessions[-1]

    async def send(self, what: str, request: Query) -> Any:
        """Return the answer to a request. `what` names it in errors."""
        for _ in range(2):
            with suppress(SessionLost):
                return await (await self._open_session()).send(what, request)
        raise MCPServerError(
            f"The MCP server {self._address.label!r} forgot a new session at once, and did not "
            f"take {what}. If it is several processes, send each session to the same one."
        )

    async def _open_session(self) -> Session:
        async with self._opening:
            if not (self._sessions and self.session.is_open):
                self._sessions.append(await Session.open(self._address, self._timeout))
                for old in [each for each in self._sessions[:-1] if not each.is_busy]:
                    self._sessions.remove(old)
                    await old.close()
            return self.session
