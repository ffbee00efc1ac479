"""What runs wait for, and answering it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from starlette.responses import Response

from loopwright import RUN_AGAIN, Allow, Deny, StoreError, ToolCall
from loopwright.stores import StoredQuestion, read_summary

from ..service import Refusal
from .fields import Field, edits, from_json, json_or_text
from .visit import Visit

_PAGE = 50
_NO_REASON = "A person denied this."

FormKind = Literal["approval", "yes or no", "choice", "record", "value", "unknown outcome"]


@dataclass(frozen=True)
class QuestionForm:
    """How a question is put on a page, and what its form then means."""

    question: StoredQuestion
    message: Any = None  # what its run was started with, where the page does not already say

    @property
    def kind(self) -> FormKind:
        question = self.question
        if question.kind == "unknown_outcome":
            return "unknown outcome"
        if Allow in get_args(question.returns):
            return "approval"
        if question.returns is bool:
            return "yes or no"
        if self.choices:
            return "choice"
        return "record" if self.properties else "value"

    @property
    def call(self) -> ToolCall | None:
        data = self.question.data
        return data if isinstance(data, ToolCall) else None

    @property
    def words(self) -> tuple[str, str]:
        """Return what is asked, without the arguments that have fields, and any tool's preview."""
        text = self.question.text
        if self.call is None:
            return text, ""
        asked, _, preview = text.partition("\n")
        arguments = json.dumps(self.call.args, ensure_ascii=False)
        return asked.replace(f" with {arguments}?", "?"), preview

    @property
    def arguments(self) -> list[Field]:
        return [Field(*pair) for pair in self.call.args.items()] if self.call else []

    @property
    def choices(self) -> list[Any]:
        return list((self.question.schema or {}).get("enum", ()))

    @property
    def properties(self) -> Mapping[str, Mapping[str, Any]]:
        return dict((self.question.schema or {}).get("properties", {}))

    def read(self, form: Mapping[str, str]) -> Any:
        """Return the answer. The store checks it against the question's type."""
        kind = self.kind
        choice = form.get("choice")
        if kind in ("approval", "yes or no"):
            if choice not in ("yes", "no"):
                raise Refusal(400, "invalid", "Choose yes or no.")
            if kind == "yes or no":
                return choice == "yes"
            if choice == "no":
                return Deny(form.get("reason", "").strip() or _NO_REASON)
            changed = edits(self.arguments, form)
            return Allow(args=changed) if changed else True
        if kind == "unknown outcome" and choice == "again":
            return RUN_AGAIN
        if kind == "choice":
            return from_json(choice or "", "The choice")
        if kind == "record":
            typed = {name: form.get(json.dumps(name), "") for name in self.properties}
            return {name: self._property(name, text) for name, text in typed.items() if text}
        return self._value(form.get("value", ""))

    def _property(self, name: str, typed: str) -> Any:
        schema = self.properties[name]
        takes_text = any(each.get("type") == "string" for each in schema.get("anyOf", [schema]))
        return typed if takes_text else json_or_text(typed)

    def _value(self, typed: str) -> Any:
        returns = self.question.returns
        if returns is str:  # an empty one may mean something, as it does to `ask_verdict`
            return typed
        if not typed.strip():
            raise Refusal(400, "invalid", "Write an answer first.")
        if returns in (int, float):
            return from_json(typed, "The answer", like=returns())
        return json_or_text(typed)


async def page(visit: Visit) -> Response:
    most = min(visit.number("show") or _PAGE, 1000)
    questions = await visit.store.questions(limit=most + 1)
    run_ids = {question.run_id for question in questions[:most]}
    messages = {run_id: await _message_of(visit, run_id) for run_id in run_ids}
    return await visit.page(
        "inbox.html",
        questions=[QuestionForm(each, messages[each.run_id]) for each in questions[:most]],
        more=most + _PAGE if len(questions) > most else None,
    )


async def _message_of(visit: Visit, run_id: str) -> Any:
    try:
        return (await read_summary(await visit.store.run(run_id), store=visit.store)).message
    except StoreError:  # a run that is damaged, or has just been deleted, must not hide the others
        return None


async def answer(visit: Visit) -> Response:
    run_id = visit.needed("id")
    question_id = visit.needed("question")
    await visit.store.run(run_id)
    # One that has been answered is looked up too, so that the store can say by whom.
    for answered in (False, True):
        for question in await visit.store.questions(run_id=run_id, answered=answered):
            if question.id == question_id:
                given = QuestionForm(question).read(visit.form)
                await visit.store.answer(run_id, {question_id: given}, by=visit.user)
                back = "run" if visit.query.get("back") == "run" else "inbox"
                return visit.redirect(back, id=run_id, done="answered")
    raise Refusal(
        409,
        "conflict",
        "The run no longer waits for this: the question has expired or been withdrawn, or the run "
        "has ended. Your answer was not taken.",
    )
