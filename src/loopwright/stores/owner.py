"""Who holds a run, and whether that process still lives."""

from __future__ import annotations

import json
import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

_held: set[str] = set()  # the tokens of this process's claims


class Owner(NamedTuple):
    """One claim by one process."""

    host: str
    space: str  # where `pid` means this process: one boot and one container. Empty if unknown.
    pid: int
    started: str  # tells a process from a later one with its pid
    token: str

    @classmethod
    def new(cls) -> Owner:
        owner = cls(*_process(os.getpid()), token=os.urandom(8).hex())
        _held.add(owner.token)
        return owner

    @classmethod
    def parse(cls, text: str) -> Owner:
        return cls(*json.loads(text))

    def text(self) -> str:
        return json.dumps(self)

    def retire(self) -> None:
        """Let this process claim the run again, even if the database could not be told."""
        _held.discard(self.token)

    def is_alive(self, *, lease_is_fresh: bool) -> bool:
        """Go by the lease, unless the operating system knows that the process has ended.

        That a process exists does not keep its lease, for it may have given the run up while the
        database was away.
        """
        me = _process(os.getpid())
        if self[:4] == me:
            return self.token in _held
        if not (lease_is_fresh and self.space and self[:2] == me[:2]):
            return lease_is_fresh
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        try:
            state, started = _status(self.pid)
        except OSError:  # hidden from this user, or gone this instant
            return lease_is_fresh
        return started == self.started and state not in "ZX"


@cache
def _process(pid: int) -> tuple[str, str, int, str]:
    """Describe this process. It is cached by pid, so that a forked child differs."""
    host = socket.gethostname()
    with suppress(OSError):
        if os.readlink("/proc/self") == str(pid):  # else /proc is another container's
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            # A time namespace shifts the start times that /proc shows.
            links = ["/proc/self/ns/pid", *filter(os.path.lexists, ["/proc/self/ns/time"])]
            return host, " ".join([boot, *map(os.readlink, links)]), pid, _status(pid)[1]
    return host, "", pid, os.urandom(8).hex()


def _status(pid: int) -> tuple[str, str]:
    """Return a process's state letter and start time."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]
