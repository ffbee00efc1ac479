"""The names of the hooks, and what they receive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

from .result import Result
from .value import Value

T = TypeVar("T")
Chain = Callable[[T], object] | Sequence[Callable[[T], object]]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StepInfo(Value):
    """What `before_step` and `after_step` receive. `result` is `None` before the step."""

    name: str
    message: Any
    result: Result[Any] | None = None


class Hooks(TypedDict, total=False):
    """The hooks of every agent."""

    alter_message_before_call: Chain[Any]
    before_call: Chain[Any]
    after_call: Chain[Result[Any]]
    alter_message_after_call: Chain[Any]
    on_error: Chain[Exception]
    before_step: Chain[StepInfo]
    after_step: Chain[StepInfo]
