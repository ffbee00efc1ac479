"""Refusing an `ask_first` pattern that matches no tool, lest the one meant run unasked."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase

from ..core.runtime.tasks import uninterrupted
from ..core.values import checks
from ..core.values.errors import ConfigError
from .toolbox import ToolServer


class PatternCheck:
    """Checks patterns against the tools that they could bind, as soon as those are known.

    That is at once, unless a server is among them, whose tools are known only once it is connected.
    """

    def __init__(
        self, owner: str, patterns: Iterable[str], names: set[str], servers: Iterable[ToolServer]
    ) -> None:
        self._owner = owner
        self._names = names
        self._servers = list(dict.fromkeys(servers))
        self.unmatched = _unmatched(patterns, names)
        if not self._servers:
            self._refuse_unmatched()

    async def finish(self, offered: Iterable[str]) -> None:
        """Check the rest, given the tools of the agent that is about to ask its model."""
        self._add(offered)
        for server in self._servers:
            if self.unmatched:
                connection = await server.connect()
                try:
                    self._add(each.spec.name for each in server.tools(connection))
                finally:
                    await uninterrupted(connection.release)
        self._refuse_unmatched()

    def _add(self, names: Iterable[str]) -> None:
        self._names.update(names)
        self.unmatched = _unmatched(self.unmatched, self._names)

    def _refuse_unmatched(self) -> None:
        for pattern in self.unmatched:
            raise ConfigError(
                f"ask_first({pattern!r}) matches no tool of {self._owner!r} or of the agents in "
                f"it, so nobody would be asked.{checks.nearest(pattern, sorted(self._names))} For "
                "another agent's tool in a handoff, pass it to HandoffFlow(permissions=). For an "
                'agent that your own code calls, write ask_first("*", when=lambda call: '
                "call.name == ...)."
            )


def _unmatched(patterns: Iterable[str], names: set[str]) -> list[str]:
    return [
        pattern
        for pattern in patterns
        if pattern != "*" and not any(fnmatchcase(name, pattern) for name in names)
    ]
