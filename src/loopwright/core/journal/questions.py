"""Questions as a store keeps them, for processes that do not have the flow's code."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from ..values.errors import OutcomeUnknown
from ..values.messages import ToolCall
from ..values.question import Question, answer_type, answer_type_name
from ..values.text import to_plain
from ..values.times import moment_at
from .format.codec import adapter_for
from .format.entries import Entry

QuestionKind = Literal["question", "check", "unknown_outcome"]


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredQuestion:
    """What a stored run needs from a person, as `store.questions` lists it. Times are in UTC.

    Attributes:
        run_id: The run that asks. `flow` and `tags` are that run's.
        id: The key of its answer in `store.answer`.
        kind: `"check"` if a guard's check asks, so that it may show text which has not passed.
            `"unknown_outcome"` if it stands for an `OutcomeUnknown`, whose answer is the step's
            return value or `RUN_AGAIN`. Its `data` has the `idempotency_key` and, unless a guard
            withholds them, the start of the tool's `arguments` or of the step's `message`.
        text: What is asked. `data`, `returns` and `path` are as for a `Question`, but a type of
            the application's own is `Any` here.
        schema: The JSON Schema of such a type.
        refusal: Why the run did not take the latest answer.
        expires: When it lapses, if it does.
        answered: When it got its `answer`, from `answered_by`.
    """

    run_id: str
    flow: str
    tags: Mapping[str, str] = field(hash=False)
    id: str
    kind: QuestionKind
    text: str
    data: Any = field(hash=False)
    returns: Any = field(repr=False)
    schema: Mapping[str, Any] | None = field(repr=False, hash=False)
    path: str
    refusal: str | None
    asked: datetime
    expires: datetime | None
    answer: Any = field(hash=False)
    answered: datetime | None
    answered_by: str | None
    position: tuple[float, int] = field(repr=False, compare=False)  # in the order of listing


def question_to_json(question: Question) -> Entry:
    return {
        "id": question.id,
        "text": question.text,
        "data": to_plain(question.data),
        "form": type(question.data).__name__,
        "returns": answer_type_name(question.returns),
        "path": question.path,
        "expires": question.expires and question.expires.timestamp(),
    }


def question_from_json(data: Entry) -> Question:
    attached = ToolCall(**data["data"]) if data["form"] == "ToolCall" else data["data"]
    returns = answer_type(data["returns"])
    expires = moment_at(data.get("expires"))
    return Question(data["id"], data["text"], attached, returns, data["path"], expires)


def listing_of(question: Question, kind: QuestionKind = "question") -> Entry:
    """Return a question with all that another process needs to check an answer to it."""
    listing = question_to_json(question) | {"kind": kind}
    if answer_type(listing["returns"]) is Any and question.returns is not Any:
        with suppress(Exception):  # a type that has no schema is checked when the run resumes
            adapter = adapter_for(question.returns)
            # An answer may name a field by its name or by its alias.
            schemas = [adapter.json_schema(by_alias=alias) for alias in (False, True)]
            listing["schemas"] = to_plain(schemas[:1] if schemas[0] == schemas[1] else schemas)
    return listing


def listing_of_new_jobs(question_id: str, path: str, new: str, recorded: str) -> Entry:
    """List the doubt whether a resume's new calls are recorded ones that have changed."""
    text = (
        f"The step {path!r} now calls {new!r} where it had called {recorded} with something else. "
        "If its jobs only come in another order, let it run again. If its messages have changed, "
        "as with the time in them, that would do the finished jobs again."
    )
    return listing_of(Question(question_id, text, {}, Any, path), "unknown_outcome")


def listing_of_unknown(unknown: OutcomeUnknown, about: Entry, returns: Any = Any) -> Entry:
    """List an unknown outcome as a question. `about` says what the step was given."""
    text = (
        f"The step {unknown.path!r} started, but recorded no result. If it had its effect, answer "
        "with its return value. If not, let it run again."
    )
    data = about | {"idempotency_key": unknown.key}
    question = Question(unknown.id, text, data, returns, unknown.path)
    return listing_of(question, "unknown_outcome")
