"""`loopwright runs`, `questions`, `answer`, `prune` and `erase`: they need a store and no code."""

from __future__ import annotations

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import click

from ...core.journal.answers import RUN_AGAIN
from ...core.journal.questions import StoredQuestion
from ...core.journal.store import RunInfo, RunStatus
from ...core.values.question import Question
from ...core.values.text import to_plain
from ...observe.formatting import format_cost, format_count, format_local_time, one_line
from ...observe.prompt import answer_hint, parse_answer, show_question
from ..exits import CommandError, echo_stderr
from ..options import json_option, store_option, use_store
from ..streams import print_result

if TYPE_CHECKING:
    from ...stores import SQLStore

T = TypeVar("T")

_PAGE = 1000
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _tags(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    tags = dict(tag.split("=", 1) for tag in given if "=" in tag)
    if len(tags) < len(given):
        raise CommandError("Give each --tag a name of its own and a value: --tag tenant=acme.")
    return tags


_tag_option = click.option(
    "--tag", "tags", multiple=True, callback=_tags, metavar="NAME=VALUE", help="Only with this tag."
)
_limit_option = click.option("--limit", type=click.IntRange(1), metavar="N", help="At most N.")


@click.command()
@store_option()
@click.option("--flow", metavar="NAME", help="Only the runs of this flow.")
@click.option("--status", type=click.Choice(get_args(RunStatus)), help="Only these runs.")
@_tag_option
@_limit_option
@json_option
def runs(store: str, limit: int | None, json_: bool, **wanted: Any) -> None:
    """List the runs in a store, newest first."""

    async def work(opened: SQLStore) -> None:
        pages = _pages(partial(opened.runs, newest_first=True, **wanted), limit)
        if json_:
            await _print_json_list(pages, _run_to_json)
        elif not await _print_runs(pages):
            echo_stderr("There are no such runs." if any(wanted.values()) else "There are no runs.")

    use_store(store, work)


@click.command()
@store_option()
@click.option("--run", "run_id", metavar="RUN_ID", help="Only this run's.")
@click.option("--answered", is_flag=True, help="List who answered what, instead.")
@_tag_option
@_limit_option
@json_option
def questions(store: str, limit: int | None, json_: bool, **wanted: Any) -> None:
    """List the questions that runs wait on, oldest first."""

    async def work(opened: SQLStore) -> None:
        if wanted["run_id"] is not None:
            await opened.run(wanted["run_id"])
        pages = _pages(partial(opened.questions, **wanted), limit)
        if json_:
            await _print_json_list(pages, _question_to_json)
            return
        count = 0
        async for page in pages:
            count += len(page)
            for question in page:
                _print_question(question)
        if not count:
            echo_stderr("There are no such questions.")
        elif not wanted["answered"]:
            echo_stderr("\nTo answer one: loopwright answer RUN_ID ID ANSWER")

    use_store(store, work)


@click.command()
@click.argument("run_id")
@click.argument("question_id", metavar="ID")
@click.argument("text", metavar="[ANSWER]", required=False)
@store_option()
@click.option("--run-again", is_flag=True, help="Say that a step of unknown outcome had no effect.")
@click.option("--by", metavar="NAME", help="Who answers, for the record.")
def answer(
    run_id: str, question_id: str, text: str | None, store: str, run_again: bool, by: str | None
) -> None:
    """Answer a question. A live run takes the answer, and a worker resumes any other."""
    if run_again == (text is not None):
        raise CommandError("Give either an answer or --run-again.")

    async def work(opened: SQLStore) -> None:
        known = await opened.questions(run_id=run_id)
        known += await opened.questions(run_id=run_id, answered=True)
        question = next((each for each in known if each.id == question_id), None)
        value = RUN_AGAIN if text is None else parse_answer(text, _type_to_read(question))
        await opened.answer(run_id, {question_id: value}, by=by)

    use_store(store, work)
    echo_stderr("Answered. Unless the run is live, a worker or `loopwright resume` continues it.")


@click.command()
@store_option()
@click.option("--older-than", required=True, metavar="AGE", help="Such as 30d, 12h or 90m.")
def prune(store: str, older_than: str) -> None:
    """Remove old runs, conversations and cycles for good. What waits is kept."""
    if not (age := re.fullmatch(r"(\d{1,6}) ?([smhdw])", older_than.strip())):
        raise CommandError("Give --older-than a whole number and a unit (s, m, h, d, w): 30d.")
    length = timedelta(**{_UNITS[age[2]]: int(age[1])})
    pruned = use_store(store, lambda opened: opened.prune(older_than=length))
    print_result(
        f"Removed {format_count(pruned.runs, 'run')}, "
        f"{format_count(pruned.memories, 'conversation')} and "
        f"{format_count(pruned.entries, 'record')} of old cycles."
    )


async def _pages(
    fetch: Callable[..., Awaitable[list[T]]], limit: int | None
) -> AsyncIterator[list[T]]:
    """Yield a long list a page at a time, so that its length costs no memory."""
    after = None
    count = 0
    while (size := _PAGE if limit is None else min(_PAGE, limit - count)) > 0:
        if not (page := await fetch(limit=size, after=after)):
            return
        yield page
        after = page[-1]
        count += len(page)


async def _print_json_list(pages: AsyncIterator[list[T]], to_json: Callable[[T], Any]) -> None:
    print_result("[")
    last = ""  # held back until it is known whether a comma follows
    async for page in pages:
        *lines, last = filter(None, [last, *(f"  {json.dumps(to_json(each))}" for each in page)])
        if lines:
            print_result(",\n".join(lines) + ",")
    print_result(f"{last}\n]" if last else "]")


def _run_to_json(run: RunInfo) -> Any:
    times = {name: to_plain(getattr(run, name)) for name in ("created", "updated", "due")}
    names = {"run_id": run.run_id, "flow": run.flow, "status": run.status, "tags": run.tags}
    return names | times | {"position": run.position, "usage": asdict(run.usage)}


async def _print_runs(pages: AsyncIterator[list[RunInfo]]) -> bool:
    """Print a table whose columns fit its first page, and say whether it had any rows."""
    widths: list[int] = []
    async for page in pages:
        rows = [_row_of(run) for run in page]
        if not widths:
            rows.insert(0, ("RUN", "FLOW", "STATUS", "UPDATED", "COST"))
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        print_result("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
    return bool(widths)


def _row_of(run: RunInfo) -> Sequence[str]:
    cost = format_cost(run.usage.cost) if run.usage.requests or run.usage.cost else ""
    return (
        one_line(run.run_id),
        one_line(run.flow),
        run.status,
        format_local_time(run.updated),
        cost,
    )


def _question_to_json(question: StoredQuestion) -> Any:
    plain = to_plain(question)
    del plain["position"]
    return plain | {"returns": answer_hint(question.returns)}


def _print_question(question: StoredQuestion) -> None:
    from rich.console import Console

    console = Console()
    show_question(console, Question(question.id, question.text, question.data, path=question.path))
    facts = [
        f"run {one_line(question.run_id)}, id {question.id}, {format_local_time(question.asked)}"
    ]
    if question.answered is not None:
        who = f" by {one_line(question.answered_by)}" if question.answered_by else ""
        facts.append(
            f"answered{who}, {format_local_time(question.answered)}: {one_line(question.answer)}"
        )
    else:
        hint = one_line(question.schema, 500) if question.schema else answer_hint(question.returns)
        again = ", or --run-again" if question.kind == "unknown_outcome" else ""
        facts.append(f"takes: {hint}{again}")
        if question.expires is not None:
            facts.append(f"expires: {format_local_time(question.expires)}")
        if question.refusal is not None:
            facts.append(f"the last answer was refused: {one_line(question.refusal, 500)}")
    print_result("\n".join(f"  {fact}" for fact in facts))


def _type_to_read(question: StoredQuestion | None) -> Any:
    """Return the type as which to read a typed answer, so that "42" can stay a text."""
    if question is None:
        return Any
    return str if (question.schema or {}).get("type") == "string" else question.returns


@click.command()
@store_option()
@_tag_option
def erase(store: str, tags: dict[str, str]) -> None:
    """Remove for good the runs with all these tags, waiting or not, and their conversations."""
    if not tags:
        raise CommandError("Say whose runs to erase, with at least one tag: --tag tenant=acme.")
    was_there = use_store(store, lambda opened: opened.erase(tags=tags))
    listed = " and ".join(f"{name}={value}" for name, value in tags.items())
    if was_there:
        print_result(f"Erased the runs and conversations with {listed}.")
    else:
        print_result(f"Nothing has {listed}, so nothing was erased.")
