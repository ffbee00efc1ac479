"""One call's place in a journal."""

from __future__ import annotations

import time
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..backend import current_task
from ..failure import mark_of
from ..result import UNPLANNED
from ..text import shorten, to_plain, to_text
from ..usage import NOTHING_SPENT
from ..verdict import Verdict
from .entries import ROOT, Entry, ending_to_json, error_to_json, usage_of, usage_to_json
from .journal import Journal, behind
from .snapshot import fingerprint

if TYPE_CHECKING:
    from ..call import Call

_PREVIEW = 20_000  # characters of a flow's output that are kept for reports


class Trail:
    """Its key is its parent's and one more segment, so branches never count in each other's way."""

    key: str

    def __init__(self, call: Call, journal: Journal) -> None:
        self.call = call
        self.journal = journal
        self.entry: Entry | None = None  # what the journal has under its key
        self.is_leaf = False  # its entry holds its value or its failure
        self.replaying = False
        self.unrecorded = NOTHING_SPENT  # its own spending, until an entry takes it
        self.children = 0
        self.branches = 0  # of a fan-out, each running a child or about to
        self.running: dict[Trail, None] = {}
        self._at = time.time()
        self._task = current_task()
        self._counts: dict[str, int] = {}
        self._expected: dict[str, Entry] = {}  # children that user code awaited in an earlier run
        self._in_one_task = True
        above = call.parent.trail if call.parent else None
        self.parent = above if above is not None and above.journal is journal else None
        if above is not None:
            above.children += 1
            if self.parent is not None:
                above.running[self] = None
        _, number, index = call.result._place
        if self.parent is None:
            self.segment = self.key = ROOT
            journal.root = self
            return
        if index == UNPLANNED:
            self.segment = self.parent.numbered(
                fingerprint([call.agent.name, self.given_hash])[:16]
            )
        else:
            self.segment = f"{number}.{index}"
        self.key = f"{self.parent.key}/{self.segment}"

    @classmethod
    async def open(cls, call: Call, journal: Journal) -> None:
        self = call.trail = cls(call, journal)
        journal.check()
        if self.parent is not None:
            self.parent.announce()
            if call.result._place[2] == UNPLANNED:
                await self.parent._check_order(self)
        if (entry := await journal.find(self.key)) is None:
            return
        agent = call.agent
        if (entry["name"], entry["kind"]) == (agent.name, agent._kind):
            if entry.get("parts", self._parts) != self._parts:
                journal.misfit(call, entry, "it has finished, with other steps than it has now")
            self.entry, self.replaying = entry, True
            self._at = entry["at"]
        elif not _ended_the_run(entry):
            journal.misfit(call, entry, f"its place held the {entry['kind']} {entry['name']!r}")

    @cached_property
    def given_hash(self) -> str:
        """The hash of the call's message."""
        return fingerprint(self.call.message)

    @cached_property
    def _parts(self) -> str:
        parts = self.call.agent._parts
        # Tools and fallbacks may come and go between deploys.
        fixed = self.call.agent._kind in ("sequence", "cycle", "broadcast", "graph")
        return fingerprint([part.name for part in parts])[:8] if fixed else ""

    @property
    def has_ended(self) -> bool:
        """Whether the call finished in an earlier run."""
        return self.entry is not None and self.entry["state"] == "ended"

    @property
    def question_id(self) -> str:
        return fingerprint([self.journal.nonce, self.key, self.given_hash])[:12]

    @property
    def order(self) -> list[tuple[int, int]]:
        """Sorts calls as their flows list them."""
        return [call.result._place[1:] for call in self.call.lineage()][::-1]

    def numbered(self, name: str) -> str:
        self._counts[name] = number = self._counts.get(name, 0) + 1
        return f"{name}-{number}"

    def go_live(self) -> None:
        trail: Trail | None = self
        while trail is not None:
            trail.replaying = False
            trail = trail.parent

    def describe(self, state: str) -> Entry:
        """Return the fields that every call's entry has."""
        result = self.call.result
        entry = {
            "state": state,
            "name": result.name,
            "kind": result._kind,
            "at": round(self._at, 6),
        }
        return entry | ({"label": result._place[0]} if result._place[0] else {})

    def spending(self, earlier: Entry | None) -> Entry:
        """Return the fields for what is not yet recorded, and what the replaced entry had."""
        usage, self.unrecorded = self.unrecorded, NOTHING_SPENT
        if earlier is not None and "usage" in earlier:
            usage += usage_of(earlier)
        if usage == NOTHING_SPENT:
            return {}
        budgets = [m.key for m in self.call.scope.meters if m.journal is self.journal]
        return {"usage": usage_to_json(usage)} | ({"budgets": budgets} if budgets else {})

    def announce(self) -> None:
        """Note that this call has begun. A leaf needs no such entry, so it waits for a reason."""
        if self.entry is None:
            self.entry = self.describe("begun")
            self.journal.note(self.key, self.entry)

    async def _check_order(self, child: Trail) -> None:
        """Catch user code that now awaits other children than it did.

        Children in one task come in a fixed order, so a difference shows at once. Among several
        tasks it shows only at the end, as a recorded child that nobody asked for.
        """
        self._in_one_task &= child._task is self._task
        in_order, key = self._in_one_task, f"{self.key}#{self.numbered('#')[2:]}"
        marker = await self.journal.find(key)
        if marker is not None and marker["child"] != child.segment:
            recorded = await self.journal.peek(f"{self.key}/{marker['child']}")
            if recorded is not None and not _ended_the_run(recorded):
                if not (in_order and marker["in_order"]):
                    self._expected[marker["child"]] = recorded
                    return
                why = f"its parent called {recorded['name']!r} at this point"
                if recorded["name"] == child.call.agent.name:
                    why = "it was given another message"
                self.journal.misfit(child.call, recorded, why)
        if marker is None or marker["child"] != child.segment:
            self.journal.note(key, {"child": child.segment, "in_order": in_order})

    def check_children(self) -> None:
        for segment, recorded in self._expected.items():
            name, _, number = segment.partition("-")
            if self._counts.get(name, 0) < int(number):
                why = f"it no longer calls {recorded['name']!r} with the recorded message"
                self.journal.misfit(self.call, recorded, why)

    def close(self) -> None:
        result = self.call.result
        if self.parent is not None:
            self.parent.running.pop(self, None)
        if result.error is not None:
            self._share_fate(result.error)
        if self.is_leaf or self.journal.broken is not None:
            return
        state = "open" if result._interrupted else "ended"
        if self.entry is None and result._interrupted and not result.error:
            return  # cancelled before it did anything
        if self.replaying and self.entry and self.entry["state"] in (state, "ended"):
            return
        entry = self.describe(state) | ending_to_json(result) | self.spending(self.entry)
        entry["took"] = round(time.time() - self._at, 6)
        if result.error is not None:
            entry["error"] = error_to_json(result.error)
        elif not result._interrupted:
            entry["parts"] = self._parts
        self.journal.note(self.key, entry | self._preview())

    def _share_fate(self, error: Exception) -> None:
        """Children that failed beside the one that ended this call are retried along with it."""
        failed = [step for step in self.call.result.steps if step.error is not None]
        causes = set(map(id, behind(error)))
        began = min((s._started for s in failed if id(s.error) in causes), default=None)
        for step in failed if began is not None else ():
            if step.error is not None and step._started + step.duration >= (began or 0.0):
                for cause in list(behind(step.error)):
                    mark_of(error).entries.update(mark_of(cause).entries)

    def _preview(self) -> Entry:
        output, steps = self.call.result.output, self.call.result.steps
        if output is None:
            return {}
        for back, step in enumerate(reversed(steps[-2:]), 1):
            if step.output is output:
                return {"output_of": -back}
        return {"preview": _preview(output)}


def _preview(output: Any) -> Any:
    if isinstance(output, Verdict):
        return to_plain(output)
    if isinstance(output, list | tuple) and len(output) > 20:
        return f"{shorten(to_text(output[:10]), 2000)} and {len(output) - 10:,} more items"
    return shorten(to_text(output), _PREVIEW)


def _ended_the_run(entry: Entry) -> bool:
    """A step that failed its run may be replaced: that is how a bug gets fixed."""
    return entry["state"] == "open" and "error" in entry and not entry.get("once")
