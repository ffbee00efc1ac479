"""Waiting, anywhere in the call tree."""

from __future__ import annotations

from collections.abc import Awaitable
from datetime import datetime, timedelta
from typing import Any

from ..journal.record import WORKING, record_of
from ..journal.timers import Wait, sleep_in
from ..kernel.call import CURRENT, Call
from ..runtime.tasks import current_task
from ..values.errors import ConfigError
from ..values.span import Role
from ..values.times import seconds_in, timestamp_of
from ..values.traits import Shape, Traits
from .base import BaseAgent


async def sleep(seconds: float | timedelta | None = None, *, until: datetime | None = None) -> None:
    """Wait for so many seconds, or `until` a time that has a zone.

    A stored run records the deadline, so a resume waits only for what is left. Under `supervise`
    or on a fleet, a run that only sleeps is put down, and resumed when it is due. As with `ask`,
    the code that comes before it in the same step then runs again.
    """
    if (seconds is None) == (until is None):
        raise ConfigError("Give sleep a length or a time: sleep(60), or sleep(until=a_datetime).")
    if until is None:
        wait = Wait(seconds=seconds_in("The length of a sleep", seconds))
    else:
        wait = Wait(until=timestamp_of("until", until))
    call = CURRENT.get()
    record = record_of(call)
    working = WORKING.get()
    if call is None or call.done or record is None:
        await wait.elapse()
    elif current_task() is not record.task:
        # Tasks that a step starts come here in no fixed order, so their waits must tell them apart.
        await _Sleep(wait).call([wait.seconds, wait.until])
    elif working is not None and working.record is record and working.key == record.key:
        # No child, so the step's value is recorded when it ends, and it never runs after that.
        await sleep_in(call, wait)
    else:
        await _Sleep(wait).call(None)


class _Sleep(BaseAgent[Any, None]):
    _call_traits = Traits(kind="sleep", shape=Shape.FUNCTION)

    def __init__(self, wait: Wait) -> None:
        self._wait = wait

    def _run(self, call: Call, message: Any) -> Awaitable[None]:
        call.span.take_role(Role.HELPER)
        return sleep_in(call, self._wait)
