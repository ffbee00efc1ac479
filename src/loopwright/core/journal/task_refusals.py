"""Refusing a resume whose tasks leave a recorded child out, and the answer that lets it go on.

A pool that has its jobs in another order calls `send("zed")` where it had called `send("ann")`. So
does one that puts the time in its messages, and going on would then repeat every effect. No journal
can tell the two apart, so a person does, as for an unknown outcome.
"""

from __future__ import annotations

from typing import NoReturn

from ..values.errors import ReplayError
from .questions import listing_of_new_jobs
from .record import CallRecord
from .task_log import TaskLog


class Refusals:
    """An answer holds until a new child has come. A later resume may be in doubt again.

    Attributes:
        has_new_jobs: Whether a person has answered that the new calls repeat no recorded one.
    """

    def __init__(self, record: CallRecord, log: TaskLog) -> None:
        self.has_new_jobs = False
        self._record = record
        self._journal = record.journal
        self._log = log
        self._has_looked = False
        self._listed = ""  # the id of the question that an earlier resume has left open

    async def look_for_answer(self) -> None:
        if self._has_looked:
            return
        self._has_looked = True
        answers = self._journal.answers
        question_id = self._record.question_id(self._log.position)
        if (question := await self._journal.peek(f"?{question_id}")) is None:
            return
        self.has_new_jobs = question["state"] == "answered" or answers.take_run_again(question_id)
        if not self.has_new_jobs:
            self._listed = question_id
            if question_id in answers:
                answers.refuse(question_id, "Only RUN_AGAIN answers it.")

    def withdraw_question(self) -> None:
        """The run has gone on, since this resume had its jobs in a better order."""
        if self._listed:
            self._journal.answers.close(self._listed, "withdrawn")
            self._listed = ""

    def refuse_swap(self, recorded: str) -> NoReturn:
        self._journal.fail(
            ReplayError(
                f"{self._record.call.path!r} may have swapped the results of equal calls in run "
                f"{self._journal.run_id!r}: {_no_longer_calls(recorded)}. If its code is "
                "unchanged, timing or a set's order has given its tasks other jobs, so resume "
                "again. To rule that out, add something plain to each message, such as an id, or "
                "use a MapFlow."
            )
        )

    async def refuse_change(self, new: str, recorded: str, *, may_be_new: bool) -> NoReturn:
        journal = self._journal
        record = self._record
        why = (
            f"{_no_longer_calls(recorded)}. Take the time and random values from a step, and sort "
            "a set before you use it"
        )
        refusal = journal.replay_error(record.call, why)
        if not may_be_new or record.has_ended or record.is_in_the_past:
            journal.fail(refusal)
        question_id = record.question_id(self._log.position)
        listing = listing_of_new_jobs(question_id, record.call.path, new, recorded)
        await journal.answers.expect(listing)
        journal.fail(
            ReplayError(
                f"{refusal} If the jobs merely come in another order, and no message holds the "
                "time, a random value or a count of jobs, resume with "
                f"answers={{{question_id!r}: loopwright.RUN_AGAIN}}. Otherwise that answer would "
                "do the finished jobs again."
            )
        )


def _no_longer_calls(recorded: str) -> str:
    return f"it no longer calls {recorded} with the recorded message, context and memory"
