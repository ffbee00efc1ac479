"""Limits on an agent's time, and on how often it is called."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Self, overload

from ..core.agents.base import Agent, AgentLike, In, Out
from ..core.agents.context import FlowContext
from ..core.agents.flow import Flow
from ..core.runtime.rate import RateLimit
from ..core.runtime.semaphore import Semaphore
from ..core.values import checks
from ..core.values.errors import ConfigError
from ..core.values.traits import Traits


class Timeout(Flow[In, Out]):
    """Cancels an agent that takes over `seconds`, and raises `TimeoutError`.

    The cancelled call leaves no trace in any conversation.
    """

    traits = Traits(kind="timeout", wraps=True)

    @overload
    def __init__(
        self, agent: Agent[In, Out], seconds: float, *, name: str | None = ...
    ) -> None: ...
    @overload
    def __init__(self, agent: AgentLike, seconds: float, *, name: str | None = ...) -> None: ...
    def __init__(self, agent: AgentLike, seconds: float, *, name: str | None = None) -> None:
        super().__init__([agent], name=name)
        self._seconds = checks.amount("seconds", seconds)

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        return await context.step(self.parts[0], message, timeout=self._seconds)

    def caption(self) -> str:
        return f"{self._seconds:g} s"


class Throttle(Flow[In, Out]):
    """Limits an agent's calls, across all the runs and threads of this process.

    `concurrency` is the most at once, and `per_second` spaces their starts evenly.
    """

    traits = Traits(kind="throttle", wraps=True)

    @overload
    def __init__(
        self,
        agent: Agent[In, Out],
        concurrency: int | None = ...,
        per_second: float | None = ...,
        *,
        name: str | None = ...,
    ) -> None: ...
    @overload
    def __init__(
        self,
        agent: AgentLike,
        concurrency: int | None = ...,
        per_second: float | None = ...,
        *,
        name: str | None = ...,
    ) -> None: ...
    def __init__(
        self,
        agent: AgentLike,
        concurrency: int | None = None,
        per_second: float | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__([agent], name=name)
        if concurrency is None and per_second is None:
            raise ConfigError("Throttle needs concurrency=, per_second= or both.")
        self._concurrency = concurrency
        self._per_second = per_second
        self._places = (
            None if concurrency is None else Semaphore(checks.count("concurrency", concurrency))
        )
        self._rate = (
            None if per_second is None else RateLimit(checks.amount("per_second", per_second))
        )
        limits = (
            concurrency and f"{concurrency} at a time",
            per_second and f"{per_second:g} a second",
        )
        self._limits = ", ".join(limit for limit in limits if limit)

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        if context.is_replay:  # which makes no calls to limit
            return await context.step(self.parts[0], message)
        async with context.holding(self._places) if self._places else nullcontext():
            if self._rate is not None:
                await self._rate.take()
            return await context.step(self.parts[0], message)

    def caption(self) -> str:
        return self._limits

    def _carry_over(self, original: Self) -> None:
        # A copy with the same limit counts its calls together with the original's.
        if self._concurrency == original._concurrency:
            self._places = original._places
        if self._per_second == original._per_second:
            self._rate = original._rate
