"""The deadlines of budgets and timeouts, which a stored run can put down and take up again."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import anyio

from .call import Call, Lane
from .scope import Key


class Deadline:
    """The end of so many seconds for a call. `at` is on anyio's clock."""

    def __init__(self, call: Call, kind: str, seconds: float) -> None:
        self.depth = call.depth
        self.is_stored = call.recorder is not None
        self.kind = kind
        self.seconds = seconds
        self.at = anyio.current_time() + seconds
        self.starts_afresh = False  # at the resume, since the run has paused for a question in it
        self._is_carried = False
        self._scopes: set[anyio.CancelScope] = set()

    @property
    def began(self) -> float:
        """When its seconds began to count, in seconds since 1970."""
        return time.time() + self.at - anyio.current_time() - self.seconds

    def carry_on(self, began: float) -> None:
        """Count from when an earlier run began to. Of several sleeps, the most generous holds."""
        at = anyio.current_time() + min(began - time.time(), 0) + self.seconds
        self._move(max(at, self.at) if self._is_carried else at)
        self._is_carried = True

    def expire(self) -> None:
        self._move(anyio.current_time())

    def _move(self, at: float) -> None:
        self.at = at
        for scope in self._scopes:
            scope.deadline = at

    @contextmanager
    def enforced_by(self, scope: anyio.CancelScope, call: Call) -> Iterator[None]:
        """Have the block's code know the scope for this deadline's, and move the two together."""
        token = _ENFORCED.set((*_ENFORCED.get(), _Enforced(self, scope, call)))
        self._scopes.add(scope)
        try:
            yield
        finally:
            self._scopes.remove(scope)
            _ENFORCED.reset(token)


class _Enforced(NamedTuple):
    deadline: Deadline
    scope: anyio.CancelScope
    call: Call


BUDGET_DEADLINES: Key[tuple[Deadline, ...]] = Key(())
_ENFORCED: ContextVar[tuple[_Enforced, ...]] = ContextVar("loopwright.deadlines", default=())


def budget_deadline(lane: Lane) -> float:
    """Return when the first budget runs out of seconds. Nothing waits for outsiders beyond it."""
    return min((each.at for each in BUDGET_DEADLINES.of(lane)), default=math.inf)


def enforced_deadlines(call: Call) -> list[Deadline]:
    """Return those that would cancel the running code, which is this call's."""
    return [each.deadline for each in _enforced_round(call)]


def _enforced_round(call: Call) -> list[_Enforced]:
    """A task may have outlived a scope, or be that of another run, as a supervisor's are."""
    in_force = (each for each in _ENFORCED.get() if each.scope in each.deadline._scopes)
    return [each for each in in_force if each.call in call.lineage()]


def foreign_deadline(call: Call) -> float:
    """Return the effective deadline of the cancel scopes that are not ours."""
    ours = [(each.scope, each.scope.deadline) for each in _enforced_round(call)]
    for scope, _ in ours:
        scope.deadline = math.inf
    deadline = anyio.current_effective_deadline()
    for scope, at in ours:
        scope.deadline = at
    return deadline
