"""Reports how a run ended, and the command that continues it."""

from __future__ import annotations

import os
import shlex
import traceback
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ..core.kernel.failure import mark_of
from ..core.values.changes import changes_to_json
from ..core.values.errors import (
    BudgetExceeded,
    ConfigError,
    LoopwrightError,
    OutcomeUnknown,
    Paused,
    ReplayError,
)
from ..core.values.question import Question
from ..core.values.redaction import redact
from ..core.values.result import Result
from ..core.values.text import to_plain
from ..observe.formatting import format_error
from ..observe.prompt import answer_hint, show_question
from ..observe.reports.page import Reportable, report
from ..observe.status import ending
from .exits import FAILURE, CommandError, echo_stderr
from .loading import user_frames
from .parameters import parameter_arguments

if TYPE_CHECKING:
    from ..core.journal.questions import StoredQuestion


def as_json(result: Result[Any], status: str) -> dict[str, Any]:
    error = result.error
    stopped = result.stopped
    questions = [
        {"id": each.id, "text": each.text, "data": to_plain(each.data), "path": each.path}
        for each in (error.questions if isinstance(error, Paused) else ())
    ]
    failure = None
    if error is not None and not isinstance(error, Paused):
        failure = {**to_plain(error), "path": mark_of(error).path}
        failure |= {"id": error.id, "key": error.key} if isinstance(error, OutcomeUnknown) else {}
    return {
        "run_id": result.run_id,
        "flow": result.name,
        "status": status,
        "completed": ending(result).status == "finished",
        "reason": ending(result).reason,
        "output": to_plain(result.output),
        "stopped": stopped and {"type": type(stopped).__name__, **to_plain(stopped)},
        "usage": asdict(result.usage),
        "duration": round(result.duration, 6),
        "error": failure,
        "questions": questions,
        **({} if result.changes is None else {"changes": changes_to_json(result.changes)}),
    } | ({"unread": to_plain(result.unread)} if result.unread else {})


def resume_command(target: str, run_id: str, store: str) -> str:
    words = shlex.join(["loopwright", "resume", target, run_id, *parameter_arguments()])
    if store == os.environ.get("LOOPWRIGHT_STORE"):
        return words
    shown = store if os.path.exists(store) else redact(store)  # a file's name holds no password
    return f"{words} --store {shlex.quote(shown)}"


def explain_error(error: Exception | None, resume: str | None) -> None:
    """Print what went wrong or, if the run waits for answers, the commands that give them."""
    if isinstance(error, Paused):
        from rich.console import Console

        for question in error.questions:
            show_question(Console(stderr=True), question)
            echo_stderr(f"  {resume} --answer {question.id} <{answer_hint(question.returns)}>")
        return
    if isinstance(error, OutcomeUnknown):
        echo_stderr(
            f"\n{error.path} began, with idempotency key {error.key}, but recorded no result."
        )
        echo_stderr(f"If it had its effect:  {resume} --answer {error.id} <its return value>")
        echo_stderr(f"If it had none:        {resume} --run-again {error.id}")
        return
    if isinstance(error, LoopwrightError):
        echo_stderr(f"Error: {redact(str(error))}")
    elif error is not None:
        echo_stderr(
            "".join(traceback.format_list(user_frames(error))) + redact(format_error(error))
        )


def explain_way_on(error: Exception | None, resume: str, listed: Sequence[StoredQuestion]) -> None:
    """Print the command that continues a failed or interrupted run, which has `listed` open."""
    if isinstance(error, Paused | OutcomeUnknown):  # `explain_error` has given their commands
        return
    if isinstance(error, ReplayError):  # the same command would be refused again
        for question in listed:
            # The run may list others too, such as an effect that a kill has left in doubt.
            if question.kind == "unknown_outcome" and question.id in str(error):
                echo_stderr(
                    "Only in the case for which the error gives RUN_AGAIN: "
                    f"{resume} --run-again {question.id}"
                )
        return
    if isinstance(error, BudgetExceeded):
        resume += f" --max-{error.resource} <more>"
    if error is not None and mark_of(error).needs_retry_failed:
        resume += " --retry-failed"
    echo_stderr(f"To continue: {resume}")


def write_report(result: Result[Any] | Reportable, path: Path) -> None:
    try:
        report(result, path)
    except OSError as error:
        raise CommandError(
            f"The report could not be written to {path}: {error.strerror}.", FAILURE
        ) from None
    echo_stderr(f"The report is in {path}")


async def refuse_question(question: Question) -> NoReturn:
    raise ConfigError(
        f"The flow asks {question.text!r}, and there is no terminal to answer at. "
        "Add --store runs.db, so that the run can pause."
    )
