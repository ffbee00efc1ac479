"""The one function that every effect passes through, and the one for decisions."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio.lowlevel

from ..runtime.tasks import uninterrupted
from .call import Call, Lane
from .protocols import Codec, Decision, Effect, Final
from .scope import Key

if TYPE_CHECKING:
    from .once import Once
    from .series import Start

Work = Callable[[Any], Awaitable[Any]]
Perform = Callable[[Call, Effect], Awaitable[Any]]

# For state that a step's code changes beside its value, such as files, and a replay must restore.
AROUND_EFFECTS: Key[Callable[[Call, Effect, Perform], Awaitable[Any]] | None] = Key(None)


def effect(
    call: Call,
    work: Work,
    given: Any,
    tag: str = "",
    codec: Codec | None = None,
    once: Once | bool = False,
    *,
    wait: bool = True,
    final: Final = False,
) -> Awaitable[Any]:
    """Do `work(given)`. In a stored run, record its value or its failure, or replay them.

    The effect with no `tag` is the call's own work; others are numbered per tag, in the order
    in which they start. `given` is hashed, and a replay with another one is a `ReplayError`.
    What the call spends meanwhile is recorded with it. If `work` calls an agent, it is no leaf:
    nothing is recorded, and it runs again around its recorded children. But a `final` value is
    recorded all the same, and a replay skips them. With `"if storable"`, another is no error.

    Without `wait`, the value is stored with the next write, and so before any effect that rests
    on it. That suits a decision that costs nothing to make again.

    With `once`, neither a resume nor another attempt starts it again. `True` is `at_most_once`.
    """
    rule = None
    if once:
        from .once import AT_MOST_ONCE, unless_started_elsewhere

        rule = AT_MOST_ONCE if once is True else once
        if not rule.is_approval:
            work = partial(unless_started_elsewhere, call, work)
    if call.handler is not None:  # both files and a journal come with a layer
        if AROUND_EFFECTS in call.scope and (around := AROUND_EFFECTS.of(call)) is not None:
            return around(call, Effect(work, given, tag, codec, rule, wait, final), _perform)
        if call.recorder is not None:
            return call.recorder.perform(Effect(work, given, tag, codec, rule, wait, final))
    return work(given) if rule is None else _once(call, work, given, rule)


def _perform(call: Call, wrapped: Effect) -> Awaitable[Any]:
    if call.recorder is not None:
        return call.recorder.perform(wrapped)
    if wrapped.once is None:
        return wrapped.work(wrapped.given)
    return _once(call, wrapped.work, wrapped.given, wrapped.once)


async def decision(lane: Lane, tag: str, number: int | None = None) -> Decision:
    """Return the lane's next decision with this tag, which an earlier run may have made.

    A caller that skips some of its decisions counts them itself, and gives the `number`.
    """
    recorder = lane.call.recorder
    return Decision() if recorder is None else await recorder.decision(lane.prefix + tag, number)


async def _once(call: Call, work: Work, given: Any, once: Once) -> Any:
    """Do what `journal/effect.py` does with `once`, in a run that has no store."""
    from .once import Claim, take_over
    from .series import Start

    start = Start("")
    if (claim := Claim.of(call, once)) is not None:
        if (match := claim.match()) is None and (clash := claim.clash()) is not None:
            await clash.wait()
            return claim.stand_back(call, clash)
        start = claim.take(match, os.urandom(8).hex())
        await start.wait()
        if start.has_outcome:
            return take_over(call, start)
        if start.tries:
            return claim.stand_back(call, start)

    async def perform() -> Any:
        try:
            call.keep(call.unwrap(await work(given)))
        except Exception as error:
            start.error = error
            raise
        start.succeed(call)
        return call.result.output

    return await begin_once(start, once, perform)


async def begin_once(start: Start, once: Once, perform: Callable[[], Awaitable[Any]]) -> Any:
    """Make a start. A cancellation waits for an `at_most_once` effect, lest its outcome be lost."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    with start.running():
        return await (perform() if once.is_approval else uninterrupted(perform))
