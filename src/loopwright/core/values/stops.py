"""Why a loop stopped."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .messages import ToolCall
from .redaction import redact
from .value import Value


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StoppedBySignal(Value):
    """The observer's reply matched this break signal."""

    signal: str

    def __str__(self) -> str:
        return f"the observer said {self.signal!r}"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StoppedByVerdict(Value):
    """The observer returned `Verdict(done=True)`."""

    def __str__(self) -> str:
        return "the observer's verdict was done"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StoppedByUntil(Value):
    """The `until` function of this name was true."""

    name: str

    def __str__(self) -> str:
        return f"the condition {self.name} was met"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StoppedByLimit(Value):
    """The loop used all its cycles, turns or handoffs, or an answer all its tokens."""

    limit: int

    def __str__(self) -> str:
        return f"the limit of {self.limit} was reached"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StoppedByStall(Value):
    """`patience` cycles in a row made no progress."""

    def __str__(self) -> str:
        return "the work stopped improving"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StoppedByBudget(Value):
    """A budget was spent."""

    def __str__(self) -> str:
        return "the budget was spent"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StoppedByAbort(Value):
    """The run was aborted."""

    def __str__(self) -> str:
        return "the run was aborted"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StoppedByError:
    """A loop with `errors="stop"` met this `error` after it had finished a draft.

    A replay has a copy of the error, so two are equal if its class's name and its text are.
    """

    error: Exception

    def __str__(self) -> str:
        return f"a step failed ({self._summary})"

    def __repr__(self) -> str:
        return f"StoppedByError({self._summary})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoppedByError) and self._summary == other._summary

    def __hash__(self) -> int:
        return hash(self._summary)

    @property
    def _summary(self) -> str:
        return redact(f"{type(self.error).__name__}: {self.error}".removesuffix(": "))


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StoppedByFinish(Value):
    """A tool or a turn called `state.finish(answer)`."""

    answer: Any

    def __str__(self) -> str:
        return "the agent was told to finish"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StoppedByPermission(Value):
    """The permission of this name denied `call` with `stop=True`."""

    call: ToolCall
    permission: str

    def __str__(self) -> str:
        return f"the permission {self.permission} denied a call of {self.call.name}"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StoppedByGuard(Value):
    """A check of a `Guard` returned `Deny(reason)`."""

    reason: str

    def __str__(self) -> str:
        return f"a guard said: {self.reason}"


Stopped = (
    StoppedBySignal
    | StoppedByVerdict
    | StoppedByUntil
    | StoppedByLimit
    | StoppedByStall
    | StoppedByBudget
    | StoppedByAbort
    | StoppedByError
    | StoppedByFinish
    | StoppedByPermission
    | StoppedByGuard
)
