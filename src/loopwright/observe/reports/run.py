"""All that the page of a run shows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...core.values.cached import cached_property
from ...core.values.errors import Paused
from ...core.values.question import Question
from ...core.values.request import SentRequest
from ...core.values.result import Result
from ...core.values.traits import Shape
from ..formatting import format_cost, format_duration
from ..status import ending
from .candidates import Contest, contest_of
from .costs import Costs, costs_of
from .cycles import LoopView
from .timeline import Timeline

_MOST_SECTIONS = 20  # for loops, and for contests
_MOST_PROMPTS = 2_000_000  # characters. A chat's requests repeat each other, so they add up fast.


class RunView:
    """A result, for `run_macros.html`. Each part is worked out when a page first asks for it.

    Args:
        window: Whether only some cycles of its loops were read, as by `read_run(cycles=)`.
        is_live: Whether it is still at work, so that a step with no end has not been cut short.
        fork_link: Gives the address at which to fork the run before a path.
        request_link: Gives the address of a page that has one request by itself.
    """

    def __init__(
        self,
        result: Result[Any],
        *,
        window: bool = False,
        is_live: bool = False,
        fork_link: Callable[[str], str] | None = None,
        request_link: Callable[[SentRequest], str] | None = None,
    ) -> None:
        self.result = result
        self.status, self.reason = ending(result)
        self.is_live = is_live
        self.fork_link = fork_link
        self.request_link = request_link
        self._window = window
        self._calls = list(result.walk())
        self._room = _MOST_PROMPTS

    @property
    def figures(self) -> dict[str, str]:
        usage = self.result.usage
        about = "~" if usage.estimated else ""
        figures = {
            "time": format_duration(self.result.time_taken),
            "cost": (about if usage.cost else "") + format_cost(usage.cost),
            "tokens": f"{about}{usage.total_tokens:,}",
            "requests": f"{usage.requests:,}",
        }
        if any(loop.is_partial for loop in self.loops):
            return figures  # the counts below would be of a few cycles only
        figures["steps"] = f"{len(self._calls) - 1:,}"
        if failures := sum(_failed(call) for _, call in self._calls):
            figures["failures"] = f"{failures:,}"
        return figures

    @property
    def questions(self) -> Sequence[Question]:
        error = self.result.error
        return error.questions if isinstance(error, Paused) else ()

    @cached_property
    def _every_loop(self) -> list[tuple[str, Result[Any]]]:
        loops = [(path, call) for path, call in self._calls if call.shape is Shape.LOOP]
        return sorted(loops, key=lambda pair: pair[0].count("/"))  # outer loops first

    @cached_property
    def loops(self) -> list[LoopView]:
        first = self._every_loop[:_MOST_SECTIONS]
        views = (LoopView(path, loop, window=self._window) for path, loop in first)
        return [view for view in views if view.records]

    @property
    def loops_left_out(self) -> int:
        return len(self._every_loop[_MOST_SECTIONS:])

    @property
    def contests(self) -> list[tuple[str, Result[Any], Contest]]:
        """Each contest that no loop's section shows, after its path and its call."""
        inside = {id(call) for _, loop in self._every_loop for _, call in loop.walk()}
        found = [
            (path, call)
            for path, call in self._calls
            if call.shape is Shape.CONTEST and id(call) not in inside
        ]
        return [(path, call, contest_of(call)) for path, call in found[:_MOST_SECTIONS]]

    @property
    def costs(self) -> Costs:
        return costs_of(self.result)

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.result)

    def make_room_for(self, request: SentRequest) -> bool:
        """Say whether the page can still hold this request. One is shown whole, or not at all."""
        if self._room <= 0:
            return False
        # A message's markup counts too, or a chat of short turns would never fill the page.
        size = len(request.system or "") + sum(len(each.text) + 100 for each in request.messages)
        size += sum(len(tool.description) + len(str(tool.parameters)) for tool in request.tools)
        if size > self._room:
            return False
        self._room -= size
        return True


def _failed(call: Result[Any]) -> bool:
    """Whether the call raised an error of its own, rather than passing on a child's."""
    began = call.error is not None and not any(step.error for step in call.steps)
    return began and ending(call).status == "failed"
