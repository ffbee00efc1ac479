"""Finding the entries that may hold unchecked text, and emptying them, with no flow's code at hand.

A guard cannot always do that when it ends: a resume may need its steps, or the steps before it that
made its message. So it leaves a mark under the key of its seal:

    {"open": true}      it is at work, or has ended and left its steps as they were
    {"passed": true}    nothing was taken out of its message or, if it is open, of its output
    "source": KEY       its message has not passed as it was, and was made beneath that call
    "steps": KEYS       with that, the steps of sequences in which the guard lies
    "age": N            with that, no loop round it has carried the text for more than N rounds
    "through": KEYS     with that, the guards round it that may have let the text pass
    "reach": DEPTH      with that, the flows from this depth down have sealed the steps that made it
    "shown": VALUE      with that, what stands for the run's message once that has gone

Nobody can tell which steps beneath a source have copied or reworded the message, so all are emptied
but those beneath an input guard, and those after the last such step of a sequence. `OUTSIDE` is the
source of the run's own message, and `SENT` that of one from its inbox or a client's context.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from ..values.cached import cached_property
from ..values.snapshot import fingerprint
from ..values.traits import Shape
from .format.entries import HEADER, OUTCOME, QUESTION, REPLY, ROOT, Entry, load
from .format.shapes import shape_of
from .requests import MARK
from .store import Row

SEAL = "#seal-"
UNKNOWN = "#unknown-"  # and an id: an effect's outcome was a question
GAP = "#gap-"  # no fork can begin between the entry that this is `after` and itself
OUTSIDE = ""
SENT = "sent"
SCREENED = "screened"  # stands for the hash of a run's message that may be replaced

# Listed is what stays of an entry, so that a new field cannot leak.
_SAYS_NOTHING = (
    *("state", "name", "kind", "at", "took", "shape", "role", "label", "outer", "model", "calls"),
    *("withheld", "usage", "budgets", "once", "revision", "completed", "rejected", "cycles"),
    *("score", "in_row"),
)
_MAY_QUOTE = ("StoppedByFinish", "StoppedByError", "StoppedByPermission")
_OPENS_THE_RUN = (f"{ROOT}:memory-", f"{ROOT}:workspace")  # read even if all steps are skipped
_NO_WORK = {"output": None, "path": ""}  # of an outcome
_AFTER_A_CALL = re.compile("[:#]")


def message_hash(header: Entry, value: object) -> str:
    """Return what stands for a run's message, in its JSON form, once that has been replaced."""
    return fingerprint([header["nonce"], value])


def keys_above(key: str) -> Iterator[str]:
    while key := key.rpartition("/")[0]:
        yield key


def is_left(key: str, body: str) -> bool:
    """Say whether an entry is the mark of a guard that has left unchecked text."""
    if SEAL not in key:
        return False
    mark = load("", key, body)
    return "open" in mark or "source" in mark


def emptied(entry: Entry) -> Entry:
    """Return the entry of a call or an effect, with nothing that was said."""
    kept = {name: value for name, value in entry.items() if name in _SAYS_NOTHING}
    if "check" in entry:  # which marks an effect; a hash of a short secret would give it away
        kept["check"] = ""
    if "error" in entry:
        kept["error"] = {"classes": entry["error"]["classes"], "text": ""}
    if "stopped" in entry and entry["stopped"]["type"] not in _MAY_QUOTE:
        kept["stopped"] = entry["stopped"]
    return kept


def why_it_differs(entry: Entry) -> str:
    """Return the cause for a `ReplayError`, where an entry's `check` is not that of the message."""
    if entry["check"] == "":  # which no message has: the replay should have skipped this entry
        return "a guard emptied its entry, and that guard has since been removed or changed"
    return "it was given another message"


def may_go_on(run_id: str, rows: Sequence[Row], *, is_completed: bool) -> bool:
    """Say whether `retry_failed` or a larger budget could still do more with this ended work."""
    if not is_completed and any('"refusal":[' in row.body for row in rows):
        return True
    collected = [row.key for row in rows if row.body.startswith('{"state":"collected"')]
    if not (collected and is_completed):
        return bool(collected)
    # A contest that has found its winner has no use for the candidates that failed.
    above = {key for each in collected for key in keys_above(each)}
    calls = ((row.key, load(run_id, row.key, row.body)) for row in rows if row.key in above)
    contests = {key for key, entry in calls if shape_of(entry) is Shape.CONTEST}
    return any(contests.isdisjoint(keys_above(key)) for key in collected)


class UncheckedText:
    """What the guards of one run have left in its journal. It is true if they have left any.

    With no `header`, the rows are only those of some rounds or steps. All goes that lies in the
    calls with the keys in `makers`.
    """

    def __init__(
        self, run_id: str, header: Entry | None, rows: Sequence[Row], makers: Sequence[str] = ()
    ) -> None:
        self._makers = tuple(f"{key}/" for key in makers)
        self._run_id = run_id
        self._header = header or {}
        self._rows = rows
        self._marks = {key: load(run_id, key, body) for _, key, body in rows if SEAL in key}
        self._sources = {mark["source"] for mark in self._marks.values() if "source" in mark}
        # Checks that never ended might have taken anything out of the run's message.
        marks = (mark for mark in self._marks.values() if mark.get("source") == OUTSIDE)
        self._drops_message = header is not None and (
            header["guards"] == "message" or any("open" in mark for mark in marks)
        )
        if self._drops_message:  # whose mark may have been pruned
            self._sources.add(OUTSIDE)
        self._screened = {  # the guards whose steps were given a checked message
            key.removesuffix(f"{SEAL}input")
            for key, mark in self._marks.items()
            if key.endswith(f"{SEAL}input") and "open" not in mark
        }
        self._screened -= {key for mark in self._marks.values() for key in mark.get("through", ())}
        self._last_steps: dict[str, int] = {}  # by sequence
        for step in (step for mark in self._marks.values() for step in mark.get("steps", ())):
            sequence, _, index = step.rpartition("/0.")
            self._last_steps[sequence] = max(int(index), self._last_steps.get(sequence, 0))

    def __bool__(self) -> bool:
        return bool(self._sources) or any("open" in mark for mark in self._marks.values())

    def emptied_rows(self) -> dict[Row, Entry]:
        """Return the rows that may hold it, in order, each with the entry that takes its place."""
        changed = {}
        for row, _, _ in self._suspects:
            entry = load(self._run_id, row.key, row.body)
            if (blank := self._blanked(row.key, entry)) != entry:
                changed[row] = blank
        return changed

    def copies(self) -> Entry:
        """Return the calls whose events may hold it, since when, and their questions' ids."""
        rows = [row for row, _, is_copied in self._suspects if is_copied]
        calls = {call for _, call, is_copied in self._suspects if is_copied} - {ROOT}
        if not calls:
            return {}
        starts = (load(self._run_id, key, body)["at"] for _, key, body in rows if key in calls)
        asked = (row for row in rows if row.key.endswith(QUESTION) or UNKNOWN in row.key)
        return {
            "calls": sorted(calls),
            "since": 0 if self._header else min(starts, default=0),
            "questions": [load(self._run_id, key, body)["id"] for _, key, body in asked],
        }

    def is_in_a_value(self) -> bool:
        """Say whether the run's message or what a step gave may still hold it."""
        rows = (row for row, _, is_copied in self._suspects if is_copied and "#" not in row.key)
        return self._new_header() != self._header or any('"value":' in row.body for row in rows)

    @cached_property
    def _suspects(self) -> list[tuple[Row, str, bool]]:
        """The rows that may hold it, each with its call, and whether that call's events may too.

        Those of a call after the last guard do not, nor those beneath one that has changed nothing.
        """
        withheld = {key for _, key, body in self._rows if '"withheld":true' in body}
        left = {key for key, mark in self._marks.items() if mark.get("source", SENT) != SENT}
        last = max((row for row in self._rows if row.key in left), default=Row(0, "", ""))
        # What these guards have streamed has passed it.
        round_it = {key for key in keys_above(last.key) if f"{key}{SEAL}output" in self._marks}
        passed = round_it | self._screened
        in_doubt = {
            key.partition("#")[0]
            for key, mark in self._marks.items()
            if "open" in mark and "passed" not in mark
        }
        found = []
        for row in self._rows:
            position, key, _ = row
            call = _AFTER_A_CALL.split(key, 1)[0]
            is_maker = f"{call}/".startswith(self._makers)
            is_screened = key in self._screened and not is_maker
            if call.partition("/")[0] != ROOT or key == ROOT or is_screened:
                continue
            is_in_source = self._is_in_a_source(call)
            if is_maker or (is_in_source and position < last.position and call not in passed):
                found.append((row, call, True))
            elif call in withheld:
                found.append((row, call, not in_doubt.isdisjoint(keys_above(call))))
            elif is_in_source or ("#sent-" in key and SENT in self._sources):
                found.append((row, call, False))
        return found

    def replacements(self, *, is_aborted: bool) -> dict[str, Entry]:
        """Return the entries that take the place of those which may hold it, the header too."""
        rows = self.emptied_rows()
        changed = {row.key: blank for row, blank in rows.items()}
        if is_aborted:
            changed |= self._without_work_so_far()
        header = self._new_header()
        is_whole = header == self._header
        # A fork needs all the entries before its point.
        header["emptied"] = next(iter(rows), self._rows[-1]).position if is_whole else 0
        return changed | {HEADER: header}

    def _is_in_a_source(self, call: str) -> bool:
        below = call
        for above in keys_above(call):
            if above in self._sources:
                return True
            index = below.removeprefix(f"{above}/0.")
            is_later = index.isdecimal() and int(index) > self._last_steps.get(above, math.inf)
            if is_later or above in self._screened:
                return False
            below = above
        return OUTSIDE in self._sources

    def _blanked(self, key: str, entry: Entry) -> Entry:
        if key.startswith(_OPENS_THE_RUN):
            return (
                entry | {"check": SCREENED} if "check" in entry and self._drops_message else entry
            )
        if "#" not in key:
            return emptied(entry)
        if MARK in key:
            known = {name: entry[name] for name in ("agent", "at", "model") if name in entry}
            return known | {"previous": None, "kept": 0, "messages": []}
        if "#sent-" in key:  # one that is unread goes back to its sender
            taken = {"value": None, "taker": entry["taker"], "position": entry["position"]}
            return taken if entry["taker"] else entry
        if REPLY in key:
            return {name: value for name, value in entry.items() if name != "answer"}
        if "#hook" in key:
            return entry | {"check": ""}
        if "#loop" in key:
            return {}
        if SEAL in key and "check" in entry:  # what one guard has passed, a later one may not
            return entry | {"check": "", "value": None, "said": [], "notes": [], "reply": ""}
        return entry

    def _without_work_so_far(self) -> dict[str, Entry]:
        """A run that stopped inside a guard reports the step before it, which made its message."""
        guards = {key.partition("#")[0] for key, mark in self._marks.items() if "source" in mark}
        found = {
            key: load(self._run_id, key, body)
            for _, key, body in self._rows
            if key in guards or key in (ROOT, OUTCOME)
        }
        outcome = found.pop(OUTCOME, None)
        if outcome is None or "history" in outcome:  # a loop reports its draft
            return {}
        if all(found[key]["state"] == "ended" for key in guards & found.keys()):
            return {}
        return {ROOT: emptied(found[ROOT]), OUTCOME: emptied(outcome) | _NO_WORK}

    def _new_header(self) -> Entry:
        header = dict(self._header)
        if SENT in self._sources and "client" in header:
            header["client"] = header["client"] | {"context": []}
        if self._drops_message:
            original = header.get("screens") or message_hash(header, header["message"]["value"])
            header["screens"] = original
            header["message"] = {"value": self._checked_message()}
        return header

    def _checked_message(self) -> object:
        """Return what a guard made of the run's message, if one was given just that."""
        return next((mark["shown"] for mark in self._marks.values() if "shown" in mark), None)
