"""Keeping the sequential tool calls of one reply in the model's order, across their branches."""

from __future__ import annotations

from contextlib import nullcontext

import anyio.lowlevel

from ..core.kernel.call import Call


class Ticket:
    """A call's place in that order.

    A call waits only for those whose branches are running. A replay leaves out the branches that
    a failure once cut off, and to wait for one of those would be to wait for ever.
    """

    def __init__(self) -> None:
        self.previous: Ticket | None = None
        self._is_running = False
        self._ended: anyio.Event | None = None  # made by the first call that waits for it
        self._stops_the_rest = False
        self._may_run: bool | None = None  # known once it has waited

    def begin(self) -> None:
        self._is_running = True

    def end(self, *, stops_the_rest: bool = False) -> None:
        self._is_running = False
        self._stops_the_rest |= stops_the_rest
        if self._ended is not None:
            self._ended.set()

    async def wait(self, call: Call) -> bool:
        """Wait for the earlier calls, and say whether this one may still run."""
        if self.previous is None:
            return True
        await anyio.lowlevel.checkpoint()  # trio starts the branches in any order
        self._may_run = await self._wait_for(self.previous, call)
        await anyio.lowlevel.checkpoint_if_cancelled()  # as it is if one of them has failed
        return self._may_run

    @staticmethod
    async def _wait_for(earlier: Ticket | None, call: Call) -> bool:
        while earlier is not None:
            if earlier._is_running:
                earlier._ended = earlier._ended or anyio.Event()
                with call.recorder.held_back() if call.recorder else nullcontext():
                    await earlier._ended.wait()
            if earlier._stops_the_rest:
                return False
            if earlier._may_run is not None:  # it has waited for all those before it
                return earlier._may_run
            earlier = earlier.previous
        return True
