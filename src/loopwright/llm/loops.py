"""The turn loop: the decorator that makes one, and the ready ones."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence
from functools import update_wrapper
from inspect import isawaitable, signature
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ..core.agents.functions import is_async
from ..core.kernel.results import trim
from ..core.runtime.tasks import pace
from ..core.values import checks
from ..core.values.errors import ConfigError
from ..core.values.messages import Message
from ..core.values.stops import Stopped, StoppedByLimit, StoppedByUntil
from ..core.values.text import name_of
from .compaction import compact_if_full
from .state import State, dialogue_of

if TYPE_CHECKING:
    from .agent import LLMAgent

Block = Callable[["LLMAgent[Any]", State], Awaitable[object]]
Condition = Callable[[State], object]

_EXAMPLE = "@loop(until=waiting_for_user, limit=50)"
_LAST_TURN = (
    "This is your last turn, and you can call no more tools. Give the best answer that you can "
    "from what you have found, and say what is left undone."
)


class Loop:
    """A turn that repeats, as `@loop` makes it. `await it(agent, state)` runs it in another turn.

    `turn`, `until` and `limit` are what it was made of, so the default loop with another limit
    is `loop(until=waiting_for_user, limit=200)(default_loop.turn)`.
    """

    def __init__(self, turn: Block, until: tuple[Condition, ...], limit: float) -> None:
        update_wrapper(self, turn, updated=())
        self.turn = turn
        self.until = until
        self.limit = limit

    async def __call__(self, agent: LLMAgent[Any], state: State) -> None:
        dialogue = dialogue_of(state)
        call = dialogue.call
        outer = state.turn
        number = 0
        state.turn = 0
        needed = dialogue.needs_answer
        dialogue.needs_answer = self._needs_answer()
        try:
            while (stopped := await self._reason(state, number)) is None:
                number += 1
                dialogue.begin_turn(number, nested=bool(outer))
                await self.turn(agent, state)
                trim(call.result)
                if perf_counter() > pace.due:  # a turn need not wait for anything
                    await pace.rest()
        finally:
            state.turn = outer or number
            dialogue.needs_answer = needed
        dialogue.stop(stopped)

    def _needs_answer(self) -> bool:
        """Say whether only an answer ends it. A turn of the user's own might call `finish`."""
        return self.turn is default_loop.turn and self.until == (waiting_for_user,)

    async def _reason(self, state: State, turns: int) -> Stopped | None:
        dialogue = dialogue_of(state)
        if dialogue.ending is not None:
            return dialogue.ending
        only_waits = dialogue.inbox and self.until == (waiting_for_user,) and turns < self.limit
        if only_waits and waiting_for_user(state) and await dialogue.take_messages():
            return None  # the user has spoken already
        for condition in self.until:
            met = condition(state)
            if await met if isawaitable(met) else met:
                return StoppedByUntil(name_of(condition))
        return StoppedByLimit(turns) if turns >= self.limit else None

    def __repr__(self) -> str:
        until = ", ".join(map(name_of, self.until))
        return f"Loop({name_of(self.turn)}, until=[{until}], limit={self.limit})"


def loop(
    *misplaced: object,
    until: Condition | Sequence[Condition] | None = None,
    limit: float | None = None,
) -> Callable[[Block], Loop]:
    """Make a loop of an `async def turn(agent, state)`, for `LLMAgent(loop=...)`.

    Before each turn it checks `until`, a function of the `State` or a list of them, and then
    `limit`, the most turns to take. Both are required. Reaching the limit does not raise: the
    reason for stopping is in `state.stopped` and `result.stopped`.
    """
    if misplaced or not until or limit is None:
        raise ConfigError(f"A loop needs both until= and limit=, by keyword: {_EXAMPLE}.")
    conditions = tuple(until) if isinstance(until, list | tuple) else (until,)
    for condition in conditions:
        checks.function("until", condition)
        checks.takes_one_argument("until", condition)
    if limit != math.inf:
        checks.count("limit", limit)

    def decorate(turn: Block) -> Loop:
        check_block("A loop's turn", turn)
        return Loop(turn, conditions, limit)

    return decorate


def check_block(what: str, block: Any) -> None:
    """Refuse anything but an async function of `(agent, state)`."""
    checks.function(what, block)
    try:
        signature(block).bind(None, None)
        fits = is_async(block)
    except TypeError:
        fits = False
    if not fits:
        raise ConfigError(
            f"{what} must be async and take two arguments: write {_EXAMPLE} above "
            f"`async def {name_of(block)}(agent, state)`."
        )


def waiting_for_user(state: State) -> bool:
    """Say whether the last message is the model's reply, with no tool result owed."""
    return not state.pending_calls and state.messages[-1].role == "assistant"


@loop(until=waiting_for_user, limit=50)
async def default_loop(agent: LLMAgent[Any], state: State) -> None:
    """Let the model think and use tools until it answers, for at most 50 turns."""
    await compact_if_full(agent, state)
    await agent.think(state)
    if state.pending_calls:
        await agent.use_tools(state)


def wrap_up_loop(limit: int = 50) -> Loop:
    """Return the default loop, but with a last turn that asks for an answer and offers no tools.

    That answer is the output. The turns ran out, so the result has `StoppedByLimit` and is not
    `completed`.
    """
    checks.count("limit", limit)

    async def wrap_up(agent: LLMAgent[Any], state: State) -> None:
        if state.turn < limit:
            await default_loop.turn(agent, state)
        else:
            await compact_if_full(agent, state)
            state.add_message(Message.notice(_LAST_TURN))
            await agent.think(state, tools=False)

    return _WrapUpLoop(wrap_up, (waiting_for_user,), limit)


class _WrapUpLoop(Loop):
    def _needs_answer(self) -> bool:
        return True

    async def _reason(self, state: State, turns: int) -> Stopped | None:
        if turns >= self.limit:  # an answer that had to be demanded is not a success
            return dialogue_of(state).ending or StoppedByLimit(turns)
        return await super()._reason(state, turns)
