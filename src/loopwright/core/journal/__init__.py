"""Recording a run, and replaying it. docs/reference/journal.md describes what is stored.

Where to look:

    basics.py                 what every call asks, whether or not it is stored
    writer.py, reader.py      entries on their way to the store, and back
    replay.py                 whether an effect is replayed, run or refused
    keys.py, task_keys.py     which child is which; `lines.py` and `task_jobs.py` know tasks again
    equal_calls.py            which of several equal ones; `recipients.py` says whom each is for
    task_order.py             the order of those tasks' children; `task_refusals.py` ends a run,
                              `task_log.py` has that order, and `task_watch.py` sees a standstill
    skipped.py                what hooks, choices and people's agents leave, for a replay to restore
    added_steps.py            which steps a round had, after a deploy has added some
    format/                   entries and values as JSON
    history.py                a loop's state in its stored form
    checkpoints.py            the positions that a resume may skip; `loop_checkpoints.py` saves a
                              loop's state, and `window.py` reads some cycles by them
    loop_conversations.py     the conversations in such a state; `whereabouts.py` finds their agents
    context_hashes.py         whose a stored conversation is
    seals.py                  what a guard has passed, in place of the entries beneath it
    sealed_steps.py           the same for the steps that made a guard's message
    shared_messages.py        when those may be sealed, if a map or a graph shares that message out
    checked_notes.py          what guards have made of a loop's task, draft and feedback
    unchecked.py              the text that guards have had to leave, for the end of their run or,
                              in `emptied_rounds.py`, for their loop's next checkpoint
    leftovers.py              the work that is still under way when a run fails or is cancelled;
                              `late_values.py` records it after the run has been released
    forks.py                  the entries before a point, as a new run
    timers.py, idle.py        deadlines, and pausing a run in which nothing else can go on
    notices.py, event_log.py  what other processes are told; `news.py` fetches what they have left
    stored_log.py             a memory's log as rows
    replies.py                the replies that the runs of a row share
    stages.py                 the rows of a dataset that is a step of the run
    tree.py, stored.py        a run's `Result`s from its entries, with its outcome over the root
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..kernel.scope import Key

if TYPE_CHECKING:
    from .journal import Journal

# Here, so that a call can ask whether it is stored without importing all that stores it.
JOURNAL: Key[Journal | None] = Key(None)
