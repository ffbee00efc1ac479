"""One message to many steps, and one step over many items."""

from __future__ import annotations

from collections import Counter
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Set, Sized
from typing import Any, Literal, get_args

from ..core.agents.base import AgentLike, BaseAgent, In, Out
from ..core.agents.context import FlowContext
from ..core.agents.current import current_call
from ..core.agents.flow import Flow
from ..core.agents.rounds import Rounds
from ..core.values import checks
from ..core.values.errors import BudgetExceeded, ConfigError
from ..core.values.result import Result, is_usable
from ..core.values.span import Place
from ..core.values.stops import Stopped, StoppedByBudget, StoppedByError
from ..core.values.text import to_text
from ..core.values.traits import Shape, Traits

Errors = Literal["raise", "collect"]


class _Parallel(Flow[In, Out]):
    _shares_message = True

    def __init__(
        self, steps: Iterable[AgentLike], name: str | None, concurrency: int | None, errors: Errors
    ) -> None:
        super().__init__(steps, name=name)
        checks.choice("errors", errors, get_args(Errors))
        self._concurrency = (
            None if concurrency is None else checks.count("concurrency", concurrency)
        )
        self._errors: Errors = errors

    async def _gather(
        self,
        context: FlowContext,
        items: Iterable[Any] | AsyncIterable[Any],
        step: Callable[[FlowContext, Any], Awaitable[Result[Any]]],
        *,
        fresh: bool,
    ) -> list[Any]:
        finished: dict[int, Result[Any]] = {}

        async def job(branch: FlowContext, item: Any) -> Any:
            finished[branch.number] = result = await step(branch, item)
            return result.output

        try:
            outputs = await context.parallel(
                items, job, concurrency=self._concurrency, errors=self._errors, fresh=fresh
            )
            for output in outputs:
                if isinstance(output, BudgetExceeded) and _binds_a_loop(output):
                    raise output  # which must stop, not take this for a draft
        except BaseException:
            numbers = range(1, max(finished, default=0) + 1)
            context.keep([finished[n].output if n in finished else None for n in numbers] or None)
            raise
        self._end(context, [finished.get(n, output) for n, output in enumerate(outputs, 1)])
        return outputs

    def _end(self, context: FlowContext, outcomes: list[Result[Any] | Exception]) -> None:
        """End as the first item that failed or was not completed, if there is one."""
        reasons = [_reason(each) for each in outcomes if not _is_completed(each)]
        if not reasons:
            return
        results = [each for each in outcomes if isinstance(each, Result)]
        if self._errors == "collect":  # whose user expects gaps in the list
            rejected = any(result.rejected for result in results)
        else:
            rejected = not all(map(is_usable, results))
        context.end(reasons[0], completed=False, rejected=rejected)


def _binds_a_loop(refusal: BudgetExceeded) -> bool:
    return bool(current_call().shared(Rounds, under=refusal))


def _is_completed(outcome: Result[Any] | Exception) -> bool:
    return isinstance(outcome, Result) and outcome.completed


def _reason(outcome: Result[Any] | Exception) -> Stopped | None:
    if isinstance(outcome, Result):
        return outcome.stopped
    return StoppedByBudget() if isinstance(outcome, BudgetExceeded) else StoppedByError(outcome)


class BroadcastFlow(_Parallel[In, Out]):
    """Sends one message to all its steps at once, and returns a list in their order.

    With a `separator` it returns one joined text. `errors="raise"` cancels the other steps and
    raises the first failure; `"collect"` puts the exception in that step's place, and the result
    is not `completed`.
    """

    traits = Traits(kind="broadcast", shape=Shape.PARALLEL, fixed_parts=True)

    def __init__(
        self,
        steps: Iterable[AgentLike],
        separator: str | None = None,
        concurrency: int | None = None,
        errors: Errors = "raise",
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(steps, name, concurrency, errors)
        if separator is not None and not isinstance(separator, str):
            raise ConfigError(f'separator must be a text, such as "\\n\\n", not {separator!r}.')
        self._separator = separator
        self._names = Counter(step.name for step in self.parts)

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        def send(branch: FlowContext, step: BaseAgent) -> Awaitable[Result[Any]]:
            # A label only where the name does not tell branches apart.
            label = "branch" if self._names[step.name] > 1 else ""
            return branch.step(step, message, label=label, keep_going=True)

        outputs = await self._gather(context, self.parts, send, fresh=False)
        if self._separator is None:
            return outputs
        return self._separator.join(
            f"{type(x).__name__}: {to_text(x)}" if isinstance(x, Exception) else to_text(x)
            for x in outputs
        )

    def _message_without(self, message: Any, spent: Set[Place]) -> Any:
        return None if len(spent) == len(self.parts) else message


class MapFlow(_Parallel[Iterable[Any] | AsyncIterable[Any], list[Any]]):
    """Runs one step on each item of an iterable, read lazily, and returns a list in order.

    Each item starts with no conversation. `errors` is as for `BroadcastFlow`.
    """

    traits = Traits(kind="map", shape=Shape.MAP)

    def __init__(
        self,
        step: AgentLike,
        concurrency: int | None = 16,
        errors: Errors = "raise",
        *,
        name: str | None = None,
    ) -> None:
        if isinstance(step, list | tuple):
            raise ConfigError("MapFlow takes one step. For several, pass SequentialFlow([...]).")
        super().__init__([step], name, concurrency, errors)

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        if isinstance(message, str | bytes | Mapping) or not isinstance(
            message, Iterable | AsyncIterable
        ):
            fix = "list(the_dict.items())" if isinstance(message, Mapping) else "[item]"
            raise ConfigError(
                f"{self.name!r} maps over a list or another iterable of items, but was given a "
                f"{type(message).__name__}. Split it into items first, or pass {fix}."
            )

        def send(branch: FlowContext, item: Any) -> Awaitable[Result[Any]]:
            return branch.step(self.parts[0], item, label="item", keep_going=True)

        return await self._gather(context, message, send, fresh=True)

    def _message_without(self, message: Any, spent: Set[Place]) -> Any:
        if type(message) not in (list, tuple):
            return message
        numbers = {number for _, number, _ in spent}
        return [None if number in numbers else item for number, item in enumerate(message, 1)]

    def message_type(self) -> Any:
        item = super().message_type()
        return Any if item is Any else list[item]  # type: ignore[valid-type]

    def expected_rounds(self, message: Any) -> int | None:
        return len(message) if isinstance(message, Sized) else None

    def caption(self) -> str:
        return "each item" + (f", {self._concurrency} at a time" if self._concurrency else "")
