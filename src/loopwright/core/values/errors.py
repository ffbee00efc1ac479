"""The errors that every part of the library shares."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .question import Question


class LoopwrightError(Exception):
    """The base of every error that loopwright raises itself."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take arguments of their own, so a copy must not go through __init__.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class ConfigError(LoopwrightError, ValueError):
    """Something is set up wrongly. The message names the fix."""


class BudgetExceeded(LoopwrightError):
    """A budget is spent. `partial_result(error)` has the work so far.

    `resource` is `"usd"`, `"tokens"`, `"requests"` or `"seconds"`, and `limit` is its amount.
    """

    def __init__(self, message: str, resource: str, limit: float, *, depth: int = 0) -> None:
        super().__init__(message)
        self.resource = resource
        self.limit = limit
        self._depth = depth  # journals store it under this name


def holder_depth(refusal: BudgetExceeded) -> int:
    """Return the depth of the call that holds the budget behind a refusal."""
    return refusal._depth


def deepen(refusal: BudgetExceeded, levels: int) -> None:
    """Place a refusal from another process in a call tree that has `levels` more above it."""
    refusal._depth += levels


class Paused(LoopwrightError):
    """A stored run waits for a person. Resume it with `answers={question.id: ...}`.

    `due` is when its next sleep ends or its next question expires, and `None` if neither will.
    A run that a supervisor or a worker has put down to sleep has no `questions`.
    """

    due: datetime | None = None

    def __init__(
        self, run_id: str, questions: Sequence[Question], due: datetime | None = None
    ) -> None:
        shown = "; ".join(f"{question.id}: {question.text!r}" for question in questions[:3])
        more = f"; and {len(questions) - 3} more" if len(questions) > 3 else ""
        super().__init__(
            f"Run {run_id!r} sleeps until {due:%Y-%m-%d %H:%M:%S %Z}."
            if due is not None and not questions
            else f"Run {run_id!r} waits for an answer ({shown}{more}). "
            f"Continue with flow.resume({run_id!r}, store=store, answers={{id: answer}})."
        )
        self.due = due
        self.run_id = run_id
        self.questions = tuple(questions)


class QuestionExpired(LoopwrightError, TimeoutError):
    """Nobody answered a question before it expired, and it has no default."""


class AnswerError(LoopwrightError, ValueError):
    """An answer has the wrong type, or belongs to no open question."""


class StoreError(LoopwrightError):
    """A store could not do what was asked. Nothing already recorded is lost."""


class UnknownRunError(StoreError, LookupError):
    """The store has no run with this id."""


class OwnershipError(StoreError):
    """Another owner is running this run, or has taken it over."""


class RunAbortedError(StoreError):
    """The run was aborted, which is final."""


class RunFinishedError(StoreError):
    """The run has finished, so it takes no more messages."""


class InboxFullError(StoreError):
    """The run has as many unread messages as it can hold."""


class ReplayError(LoopwrightError):
    """The flow or its message no longer fits the run's journal."""


class CacheMissError(ReplayError):
    """A `Cache` in replay mode has no reply. The message shows how the request has changed."""


class WorkspaceError(LoopwrightError):
    """A workspace cannot be used as it is. No file was overwritten without being saved."""


class OutcomeUnknown(LoopwrightError):
    """An `at_most_once` step or an approved tool started, and its run has no result of it.

    Find out, then resume with `answers={error.id: its_return_value}`, or with
    `answers={error.id: RUN_AGAIN}` if it had none. `key` is the step's idempotency key.
    """

    def __init__(self, run_id: str, path: str, id: str, key: str) -> None:
        super().__init__(
            f"The outcome of {path!r} in run {run_id!r} is unknown: it runs at most once, and it "
            f"started (with idempotency key {key}) but recorded no result. If it had its effect, "
            f"resume with answers={{{id!r}: its_return_value}}; if not, with "
            f"answers={{{id!r}: loopwright.RUN_AGAIN}}."
        )
        self.run_id = run_id
        self.path = path
        self.id = id
        self.key = key


# These are about the run, not about one step: nothing retries, replaces or collects them.
RUN_ERRORS = (Paused, StoreError, ReplayError, OutcomeUnknown, AnswerError)


def is_catchable(error: BaseException) -> bool:
    """Say whether a flow may retry a failure, or go on with something else."""
    if isinstance(error, BaseExceptionGroup):  # from a step's own task group
        return all(map(is_catchable, error.exceptions))
    return isinstance(error, Exception) and not isinstance(error, (BudgetExceeded, *RUN_ERRORS))
