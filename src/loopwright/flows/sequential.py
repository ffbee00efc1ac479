"""One step after another."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from itertools import pairwise
from typing import Any, overload

from ..core.agents.base import Agent, AgentLike, BaseAgent, In, Out, implements_rshift
from ..core.agents.context import FlowContext
from ..core.agents.flow import Flow
from ..core.agents.functions import as_agent
from ..core.agents.structure import is_bare, reply_type
from ..core.values.result import is_denied
from ..core.values.traits import Arrow, Traits

Step = Agent[In, Out] | Callable[[In], Out]


class SequentialFlow(Flow[In, Out]):
    """Feeds each step's output to the next. `a >> b` makes one whose types are checked,
    and a tuple of steps one that has the types of its first and last.

    It ends at a step whose work was rejected or is missing, with that work and that step's reason,
    unless it is to `keep_going`. A guard's denial always ends it.
    """

    traits = Traits(kind="sequence", fixed_parts=True)
    _is_sequential = True

    # A list's type says nothing of its order, so only a tuple's last step can type the output.
    @overload
    def __init__(
        self,
        steps: tuple[Step[In, Any], *tuple[AgentLike, ...], Agent[Any, Out]],
        *,
        name: str | None = ...,
        keep_going: bool = ...,
    ) -> None: ...
    @overload
    def __init__(
        self,
        steps: tuple[Step[In, Any], *tuple[AgentLike, ...], Callable[[Any], Awaitable[Out]]],
        *,
        name: str | None = ...,
        keep_going: bool = ...,
    ) -> None: ...
    @overload
    def __init__(
        self,
        steps: tuple[Step[In, Any], *tuple[AgentLike, ...], Callable[[Any], Out]],
        *,
        name: str | None = ...,
        keep_going: bool = ...,
    ) -> None: ...
    @overload
    def __init__(
        self, steps: Iterable[AgentLike], *, name: str | None = ..., keep_going: bool = ...
    ) -> None: ...
    def __init__(
        self, steps: Iterable[AgentLike], *, name: str | None = None, keep_going: bool = False
    ) -> None:
        super().__init__(steps, name=name)
        self.keep_going = keep_going

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        for step in await context.steps_to_take(self.parts):
            result = await context.step(step, message, keep_going=self.keep_going)
            if not result.completed and is_denied(result):
                return result
            message = result.output
        return message

    def _reply_type(self) -> Any:
        return reply_type(self.parts[-1])

    def output_parts(self) -> list[int]:
        return [len(self.parts) - 1]

    def arrows(self) -> Iterable[Arrow]:
        return in_line([None, *range(len(self.parts)), None])


def in_line(stops: Iterable[int | None]) -> list[Arrow]:
    return [Arrow(source, target) for source, target in pairwise(stops)]


@implements_rshift
def _join(first: Any, second: Any) -> BaseAgent[Any, Any]:
    steps: list[BaseAgent[Any, Any]] = []
    for side in map(as_agent, (first, second)):
        if type(side) is SequentialFlow and is_bare(side) and not side.keep_going:
            steps.extend(side.parts)
        else:
            steps.append(side)
    return SequentialFlow(steps)
