"""Telling apart calls with equal messages that are for different people.

Equal calls may stand in for each other in a resume. But one with another `context=` or `memory=`
has a result that is someone else's, and so has one with another object in its message.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from ..kernel.call import Call
from ..layers.memory.forks import is_same_context
from ..layers.memory.memory import Memory, log_of
from ..values.errors import StoreError
from ..values.redaction import redact_plain
from ..values.snapshot import SCALARS, fingerprint, hash_of_insides, identity, snapshot
from .history import began_in_an_old_format
from .journal import salt_of
from .lines import Line

if TYPE_CHECKING:
    from .record import CallRecord

# Whom a call is for: each field of its own context and its memory, with the value. Both are hashed.
Marks = frozenset[tuple[str, str]]
_MOST_FIELDS = 32  # a larger context is data, and counts as one field


class _Hashes(NamedTuple):
    marks: Marks  # for the journal
    exact: str  # for this process
    given: Any  # kept, lest another object get its address


@dataclass(slots=True)
class _Given:
    """A call's own options, and when it ended."""

    options: dict[str, Any]
    ended: float = math.inf

    def note_end(self, _: Call) -> None:
        self.ended = perf_counter()


class Recipients:
    """Whom the children of one call are for."""

    def __init__(self, record: CallRecord) -> None:
        self._record = record
        self._journal = record.journal
        self._hashes: dict[tuple[str, int], _Hashes] = {}  # by the option and the object's id
        # The first of some equal calls. With its line go its message and that one's identity.
        self._first_message: dict[str, tuple[Line, str, Any]] = {}
        self._latest: dict[str, _Given] = {}  # by group

    def of(self, call: Call) -> Marks:
        options = _own_options(call).items()
        return frozenset().union(*(self._hashes_of(*each).marks for each in options))

    def hash_of(self, call: Call) -> str:
        """Return one hash for all the marks, which costs much less than they do, or "" for none."""
        fields = [self._fields_of(given)[0] for given in _own_options(call).values()]
        if not fields:
            return ""
        return fingerprint([salt_of(self._journal.header), *map(redact_plain, fields)])[:12]

    def refuse_if_mistakable(self, call: Call, name: str, line: Line) -> None:
        """Refuse a call that differs from an equal one only in what no journal can see."""
        if type(call.message) not in SCALARS and line.has_called:
            mine = identity(call.message)
            other, its, _ = self._first_message.setdefault(name, (line, mine, call.message))
            if other is not line and its != mine:
                self._refuse(call, "messages")
        if line.is_root or not (options := _own_options(call)):
            return
        given = _Given(options)
        call.on_end += (given.note_end,)
        earlier = self._latest.get(line.group, given)
        self._latest[line.group] = given
        if earlier.ended < line.started:  # one task followed the other, which tells them apart
            return
        others = earlier.options
        are_alike = all(self._are_alike(each, others[each], options[each]) for each in options)
        # An earlier release has let such calls through, and its run must still resume.
        if not are_alike and not began_in_an_old_format(self._record.call):
            self._refuse(call, "contexts or memories")

    def _are_alike(self, option: str, one: Any, other: Any) -> bool:
        if is_same_context(one, other):
            return True
        return self._hashes_of(option, one).exact == self._hashes_of(option, other).exact

    def _hashes_of(self, option: str, given: Any) -> _Hashes:
        """They are taken once, since the children may change the object, and a replay does not."""
        if (hashes := self._hashes.get((option, id(given)))) is not None:
            return hashes
        fields, exact = self._fields_of(given)
        salt = salt_of(self._journal.header)
        marks = frozenset(
            (
                fingerprint([salt, option, name])[:8],
                fingerprint([salt, fingerprint({name: value}, redact_plain)])[:16],  # and no key
            )
            for name, value in fields.items()
        )
        hashes = _Hashes(marks, identity(exact), given)
        if type(given) not in SCALARS:
            self._hashes[option, id(given)] = hashes
        return hashes

    def _fields_of(self, given: Any) -> tuple[dict[str, Any], Any]:
        """Return what a journal knows an option by, and what this process does."""
        if not isinstance(given, Memory):
            return _fields_of_context(given), given
        # A `Memory()` is known by how it began before this run, which no turn changes.
        earlier = {}
        for name, entries in log_of(given).contents.conversations.items():
            if messages := [
                each.message for each in entries if each.run_id != self._journal.run_id
            ]:
                earlier[name] = messages
        return {"": snapshot([messages[0] for messages in earlier.values()][:1])}, earlier

    def _refuse(self, call: Call, what: str) -> None:
        self._journal.fail(
            StoreError(
                f"{call.path!r} is called from several tasks with {what} that the journal cannot "
                "tell apart, so a resume could swap their results. Add something plain to the "
                "message, such as an id, or use a MapFlow."
            )
        )


def _fields_of_context(context: Any) -> dict[str, Any]:
    plain = snapshot(context)
    if isinstance(plain, dict) and 0 < len(plain) <= _MOST_FIELDS:
        return plain  # the settings of a client that it holds may change, and are not in this
    return {"": [plain, hash_of_insides(context) if isinstance(plain, str) else ""]}


def _own_options(call: Call) -> dict[str, Any]:
    """Return the call's context, and its memory or that one's id. What it inherits says nothing."""
    own = {}
    for name in ("context", "memory"):
        given = call.options.get(name)
        if given is None or call.parent is None:
            continue
        above = (each.options[name] for each in call.parent.lineage() if name in each.options)
        if next(above, None) is not given:
            own[name] = getattr(given, "id", given) if name == "memory" else given
    return own
