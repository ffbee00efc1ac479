"""Trying again, and trying something else."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Set
from datetime import timedelta
from functools import partial
from typing import Any, cast, overload

from ..core.agents.base import Agent, AgentLike, In, Out
from ..core.agents.context import FlowContext
from ..core.agents.flow import Flow
from ..core.values import checks
from ..core.values.errors import ConfigError
from ..core.values.result import Result
from ..core.values.span import Place
from ..core.values.traits import Arrow, Traits

On = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool]
Wait = Callable[[Any], float] | float | timedelta | None


def _as_test(on: Any) -> Callable[[Exception], bool]:
    kinds = tuple(on) if isinstance(on, list | tuple) else (on,)
    if kinds and all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        return lambda error: isinstance(error, kinds)
    if isinstance(on, type) or not callable(on):
        raise ConfigError(
            "on must be an exception class, a tuple of them, or a function of the exception, "
            f"such as on=TimeoutError, not {on!r}."
        )
    return cast(Callable[[Exception], bool], on)


class Retry(Flow[In, Out]):
    """Calls an agent again when it fails, up to `attempts` times in all.

    `wait` is a tenacity wait strategy or a number of seconds; by default it is random, and its
    ceiling doubles from half a second up to 30. A failed attempt leaves no trace in any
    conversation. A cancellation, a pause and a spent budget are never retried.
    """

    traits = Traits(kind="retry", wraps=True)
    _shares_message = True

    @overload
    def __init__(
        self,
        agent: Agent[In, Out],
        attempts: int = ...,
        on: On = ...,
        wait: Wait = ...,
        *,
        name: str | None = ...,
    ) -> None: ...
    @overload
    def __init__(
        self,
        agent: Callable[[In], Awaitable[Result[Out]]],
        attempts: int = ...,
        on: On = ...,
        wait: Wait = ...,
        *,
        name: str | None = ...,
    ) -> None: ...
    @overload
    def __init__(
        self,
        agent: Callable[[In], Awaitable[Out]],
        attempts: int = ...,
        on: On = ...,
        wait: Wait = ...,
        *,
        name: str | None = ...,
    ) -> None: ...
    @overload
    def __init__(
        self,
        agent: Callable[[In], Out],
        attempts: int = ...,
        on: On = ...,
        wait: Wait = ...,
        *,
        name: str | None = ...,
    ) -> None: ...
    @overload
    def __init__(
        self,
        agent: AgentLike,
        attempts: int = ...,
        on: On = ...,
        wait: Wait = ...,
        *,
        name: str | None = ...,
    ) -> None: ...
    def __init__(
        self,
        agent: AgentLike,
        attempts: int = 3,
        on: On = Exception,
        wait: Wait = None,
        *,
        name: str | None = None,
    ) -> None:
        import tenacity

        super().__init__([agent], name=name)
        if wait is None:
            wait = tenacity.wait_random_exponential(multiplier=0.5, max=30)
        elif not callable(wait):
            seconds = wait.total_seconds() if isinstance(wait, timedelta) else wait
            wait = tenacity.wait_fixed(seconds and checks.amount("wait", seconds))
        self._attempts = checks.count("attempts", attempts)
        self._on = _as_test(on)
        self._policy = tenacity.AsyncRetrying(
            stop=tenacity.stop_after_attempt(attempts),
            wait=wait,
            reraise=True,
        )

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        from tenacity import retry_if_exception

        failures: list[Exception] = []

        async def attempt() -> Result[Any]:
            try:
                return await context.attempt(self.parts[0], message)
            except Exception as error:
                failures.append(error)
                raise

        async def rest(seconds: float) -> None:
            await _announce(context, len(failures), failures[-1], seconds)
            await context.sleep(seconds)

        retry = retry_if_exception(partial(context.catches, on=self._on))
        return await self._policy.copy(sleep=rest, retry=retry)(attempt)

    def _message_without(self, message: Any, spent: Set[Place]) -> Any:
        return None if len(spent) == self._attempts else message

    def caption(self) -> str:
        return f"up to {self._attempts} attempts"


class Fallback(Flow[In, Out]):
    """Tries agents in order, and returns the first success or raises the last failure.

    A failed attempt leaves no trace in any conversation. A cancellation, a pause and a spent
    budget are never caught.
    """

    traits = Traits(kind="fallback", wraps=True)
    _shares_message = True

    def __init__(
        self, agents: Iterable[AgentLike], on: On = Exception, *, name: str | None = None
    ) -> None:
        super().__init__(agents, name=name)
        self._on = _as_test(on)

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        for number, agent in enumerate(self.parts[:-1], 1):
            try:
                return await context.attempt(agent, message, same_key=False)
            except Exception as error:
                if not context.catches(error, self._on):
                    raise
                await _announce(context, number, error)
        return await context.attempt(self.parts[-1], message, same_key=False)

    def _message_without(self, message: Any, spent: Set[Place]) -> Any:
        return None if len(spent) == len(self.parts) else message

    def arrows(self) -> Iterable[Arrow]:
        for index in range(len(self.parts)):
            yield Arrow(index - 1, index, "fails") if index else Arrow(None, 0)
            yield Arrow(index, None)


async def _announce(
    context: FlowContext, attempt: int, error: Exception, wait: float = 0.0
) -> None:
    from ..core.values.events import Retrying  # slow to import, and most runs send no event

    await context.publish(Retrying, attempt=attempt, error=error, wait=wait)
