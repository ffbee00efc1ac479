"""Deadlines whose outcome is recorded, so that a resume cannot flip it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import anyio.lowlevel

from ..kernel.call import Call, Lane
from ..kernel.deadlines import Deadline
from ..kernel.effects import decision
from ..runtime.tasks import undoing_cancel_requests
from ..values.usage import spent_since
from .events.channels import hurry
from .forks import Attempt
from .memory.session import CONVERSATIONS

T = TypeVar("T")


async def within(
    lane: Lane,
    deadline: Deadline,
    work: Callable[[], Awaitable[T]],
    expired: Callable[[], Exception],
) -> T:
    """Run `work`, or cancel it at the deadline and raise `expired()`, leaving no conversation."""
    lateness = await decision(lane, "deadline")
    if lateness.made is not None:
        lateness.replay(error := expired())
        raise error
    before = lane.usage
    with protecting_cancel(lane):
        async with Attempt(lane, undone_by_failure=False) as attempt:
            scope = _cancel_scope(lane.call, deadline)
            with scope, deadline.enforced_by(scope, lane.call):
                await anyio.lowlevel.checkpoint_if_cancelled()
                return await work()
            attempt.reject()
    error = expired()
    hurry(lane.call)
    lateness.record_soon(error, spent_since(before, lane.usage))
    raise error


def protecting_cancel(lane: Lane) -> AbstractContextManager[None]:
    """Return `undoing_cancel_requests()`, unless no cancel scope of ours can be round the lane."""
    if lane is lane.call and (lane.call.parent is None or CONVERSATIONS.of(lane) is None):
        return nullcontext()
    return undoing_cancel_requests()


def _cancel_scope(call: Call, deadline: Deadline) -> anyio.CancelScope:
    if (recorder := call.recorder) is None or not (recorder.replaying and recorder.has_ended):
        return anyio.CancelScope(deadline=deadline.at)
    scope = anyio.CancelScope()  # the call was in time once, and a slow replay must not undo that
    recorder.when_live(lambda: setattr(scope, "deadline", deadline.at))
    return scope
