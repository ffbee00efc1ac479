"""`loopwright run`, `resume` and `fork`."""

from __future__ import annotations

import asyncio
import os
import shlex
import sys
import threading
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import click

from ...core.agents.base import BaseAgent
from ...core.agents.given_parameters import as_started, given_to
from ...core.journal.answers import RUN_AGAIN
from ...core.journal.basics import STORED_MESSAGE
from ...core.journal.format.entries import HEADER
from ...core.journal.stored import find_entry
from ...core.kernel.failure import partial_result
from ...core.values.changes import some_of
from ...core.values.errors import AnswerError, LoopwrightError, OutcomeUnknown, ReplayError
from ...core.values.result import Result
from ...observe import Progress, ask_terminal
from ...observe.formatting import displaced_lines, one_line
from ...observe.prompt import parse_answer
from ...observe.status import ending
from ..exits import (
    CODES,
    CommandError,
    cancelled_by_signals,
    echo_stderr,
    exit_code_for,
    exit_process,
)
from ..loading import load_flow
from ..message import as_message, read_text
from ..options import (
    check_store_folder,
    html_option,
    json_option,
    opened_store,
    quiet_option,
    spending_options,
    store_option,
    stored_run,
    take_spending,
    use_store,
    with_options,
)
from ..outcome import (
    as_json,
    explain_error,
    explain_way_on,
    refuse_question,
    resume_command,
    write_report,
)
from ..streams import print_json, print_result, redirect_user_output
from ..workspace import workspace_arguments, workspace_of, workspace_options

_shared = with_options(
    click.option("--context", metavar="TEXT", help="The call's context, such as a user's id."),
    workspace_options,
    spending_options,
    json_option,
    html_option,
    click.option("--no-input", is_flag=True, help="Pause at a question, even at a terminal."),
    quiet_option,
)


@click.command()
@click.argument("target", metavar="FLOW")
@click.argument("message", required=False)
@click.option(
    "--file",
    "-f",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    help="Read the message from this file.",
)
@click.option("--encoding", metavar="NAME", help="Of the file or standard input, if not Unicode.")
@click.option("--json-message", is_flag=True, help="Read the message as JSON.")
@store_option(required=False)
@click.option("--run-id", metavar="ID", help="The run's id in the store. A known id resumes.")
@_shared
def run(
    target: str,
    message: str | None,
    file: Path | None,
    encoding: str | None,
    json_message: bool,
    **settings: Any,
) -> None:
    """Run a flow on a message, and print its output.

    FLOW is app.py:flow or package.module:flow. The message is MESSAGE, a file or standard input.
    """
    job = _RunJob(target, take_spending(settings), **settings)
    if job.store is None and job.run_id is not None:
        raise CommandError("--run-id needs a store: add --store runs.db.")
    check_store_folder(job.store)
    if job.store is not None and job.run_id is None:
        job = replace(job, run_id=os.urandom(6).hex())
    with redirect_user_output():
        flow = load_flow(target)
        value = as_message(read_text(message, file, encoding), flow, is_json=json_message)
        outcome = job.execute(flow, value)
    job.finish(*outcome)


@click.command()
@click.argument("target", metavar="FLOW")
@click.argument("run_id")
@store_option()
@click.option(
    "--answer",
    nargs=2,
    multiple=True,
    metavar="ID VALUE",
    help="Answer a question, or give the return value of a step whose outcome is unknown.",
)
@click.option(
    "--run-again",
    multiple=True,
    metavar="ID",
    help="Say that a step whose outcome is unknown had no effect.",
)
@click.option("--retry-failed", is_flag=True, help="Also retry the failures that were collected.")
@_shared
def resume(
    target: str,
    answer: tuple[tuple[str, str], ...],
    run_again: tuple[str, ...],
    retry_failed: bool,
    **settings: Any,
) -> None:
    """Continue a stored run from where it stopped."""
    job = _RunJob(target, take_spending(settings), **settings)
    stored = stored_run(settings["store"], settings["run_id"], steps=False)
    types = {question.id: question.returns for question in stored.questions}
    if isinstance(stored.result.error, OutcomeUnknown):
        types[stored.result.error.id] = Any
    answers: dict[str, Any] = dict.fromkeys(run_again, RUN_AGAIN)
    for key, text in answer:
        if key in answers:
            raise CommandError(f"{key} is answered twice. Give it one --answer or one --run-again.")
        answers[key] = parse_answer(text, types.get(key, Any))
    with redirect_user_output():
        flow = load_flow(target)
        try:
            outcome = job.execute(flow, STORED_MESSAGE, answers=answers, retry_failed=retry_failed)
        except AnswerError:  # not checked first, because giving the same answer again is harmless
            if not (closed := [key for key in answers if key not in types]):
                raise
            raise CommandError(
                f"Run {job.run_id!r} has no open question {closed[0]!r}. "
                "`loopwright show` lists those that it has."
            ) from None
    job.finish(*outcome)


@click.command()
@click.argument("target", metavar="FLOW")
@click.argument("run_id")
@store_option()
@click.option("--before", metavar="POINT", help='Such as "cycle 3". Without it, list the points.')
@click.option("--new-id", metavar="ID", help="The new run's id.")
@click.option(
    "--repeat-effects",
    is_flag=True,
    help="Let at_most_once and approved effects after the point happen again.",
)
@_shared
def fork(
    target: str, before: str | None, new_id: str | None, repeat_effects: bool, **settings: Any
) -> None:
    """Go on from a point of a stored run, as a new run. --set changes the flow."""
    from ...core.journal.forks import fork_points, fork_run  # which loads the recorder

    location, run_id = settings["store"], settings["run_id"]
    stored_run(location, run_id, steps=False)  # which explains an unknown id
    if before is None:
        points = use_store(location, lambda store: fork_points(run_id, store=store))
        print_result("\n".join(one_line(point, 500) for point in points))
        return
    job = _RunJob(target, take_spending(settings), **settings)
    with redirect_user_output():
        flow = load_flow(target)
        header = use_store(location, lambda store: find_entry(store, run_id, HEADER))
        flow = as_started(flow, header or {}, but=given_to(flow))
        copy = partial(fork_run, run_id, before=before, repeat_effects=repeat_effects)
        new_id = use_store(location, lambda store: copy(store=store, new_id=new_id, flow=flow.name))
        job = replace(job, run_id=new_id)
        outcome = job.execute(flow, STORED_MESSAGE)
    job.finish(*outcome)


@dataclass(frozen=True)
class _RunJob:
    """One `run`, `resume` or `fork`, with the options that they all take."""

    target: str
    spending: dict[str, Any]
    store: str | None
    run_id: str | None
    context: str | None
    json_: bool
    html: Path | None
    no_input: bool
    quiet: bool
    workspace: str | None
    protect: tuple[str, ...]
    setup: str | None
    _threads: set[threading.Thread] = field(default_factory=lambda: set(threading.enumerate()))

    def execute(
        self, flow: BaseAgent[Any, Any], message: Any, **options: Any
    ) -> tuple[Result[Any], int | None]:
        """Return the result or the work so far, and the signal that interrupted it."""
        options |= self.spending | {"context": self.context}
        options["workspace"] = workspace_of(self.workspace, self.protect, self.setup)
        options["on_event"] = None if self.quiet else Progress()
        if not self.no_input and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
            options["human"] = ask_terminal
        elif self.store is None:
            options["human"] = refuse_question
        return asyncio.run(self._call(flow, message, options))

    async def _call(
        self, flow: BaseAgent[Any, Any], message: Any, options: dict[str, Any]
    ) -> tuple[Result[Any], int | None]:
        signals: list[int] = []
        async with opened_store(self.store) as store:
            if store is not None and (header := await find_entry(store, str(self.run_id), HEADER)):
                flow = as_started(flow, header, but=given_to(flow))
            try:
                with cancelled_by_signals(signals):
                    whole = await flow.call(message, store=store, run_id=self.run_id, **options)
                return whole, None
            except (Exception, asyncio.CancelledError) as error:
                if (result := partial_result(error)) is None:
                    if not signals:
                        raise  # it never started
                    result = Result(None)
                result.error = error if isinstance(error, Exception) else None
                return result, signals[0] if signals and result.error is None else None

    def finish(self, result: Result[Any], interrupted_by: int | None) -> NoReturn:
        status = ending(result).status
        error = result.error
        code = 128 + interrupted_by if interrupted_by else CODES.get(status, exit_code_for(error))
        if self.json_:
            print_json(as_json(result, "interrupted" if interrupted_by else status))
        elif result.output is not None and status not in ("failed", "paused"):
            print_result(result.text)
        for message in result.unread:
            echo_stderr(f"No loop took this message: {one_line(message, 500)}")
        resume = self.store and resume_command(self.target, str(self.run_id), self.store)
        resume = resume and resume + workspace_arguments(self.workspace, self.setup)
        if result.changes and not self.quiet:
            echo_stderr(f"Changed in {self.workspace}: {some_of(result.changes.files)}")
        for line in displaced_lines(result.changes, self.workspace):
            echo_stderr(line)
        if resume and self.context is not None:
            resume += f" --context {shlex.quote(self.context)}"
        if error is not None or interrupted_by:
            # The last line of progress has already given a short message in full.
            told = status == "failed" and not self.quiet and len(str(error)) < 300
            explain_error(None if told and isinstance(error, LoopwrightError) else error, resume)
            if self.store and resume:
                listed = []
                if isinstance(error, ReplayError):
                    listed = use_store(self.store, lambda s: s.questions(run_id=self.run_id))
                explain_way_on(error, resume, listed)
        elif self.store and not self.quiet:
            echo_stderr(f"It is stored as run {self.run_id}")
        if self.html is not None:
            write_report(result, self.html)
        exit_process(code, self._threads, [interrupted_by] if interrupted_by else [])
