"""Telling apart calls with equal messages that are for different people.

Equal calls may stand in for each other in a resume. But one with another `context=` or `memory=`
has a result that is someone else's, and so has one with another object in its message.
"""

from __future__ import annotations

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


class Recipients:
    """Whom the children of one call are for."""

    def __init__(self, record: CallRecord) -> None:
        self._record = record
        self._journal = record.journal
        self._hashes: dict[tuple[str, int], _Hashes] = {}  # by the option and the object's id
        # The first of some equal calls. With its line go its message and that one's identity.
        self._first_message: dict[str, tuple[Line, str, Any]] = {}
        self._first_options: dict[str, dict[str, Any]] = {}

    def of(self, call: Call) -> Marks:
        options = _own_options(call).items()
        return frozenset().union(*(self._hashes_of(*each).marks for each in options))

    def refuse_if_mistakable(self, call: Call, name: str, line: Line) -> None:
        """Refuse a call that differs from an equal one only in what no journal can see."""
        if type(call.message) not in SCALARS and line.has_called:
            mine = identity(call.message)
            other, its, _ = self._first_message.setdefault(name, (line, mine, call.message))
            if other is not line and its != mine:
                self._refuse(call, "messages")
        if line.is_root or not (options := _own_options(call)):
            return
        first = self._first_options.setdefault(line.group, options)
        are_alike = all(self._are_alike(each, first[each], options[each]) for each in options)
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
        if isinstance(given, Memory):
            beginning, exact = self._beginning_of(given)
            fields = {"": beginning}
        else:
            fields = _fields_of(given)
            exact = given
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

    def _beginning_of(self, memory: Memory) -> tuple[Any, Any]:
        """A `Memory()` is known by how it began before this run, which no turn changes."""
        earlier = {}
        for name, entries in log_of(memory).contents.conversations.items():
            if messages := [
                each.message for each in entries if each.run_id != self._journal.run_id
            ]:
                earlier[name] = messages
        return [messages[0] for messages in earlier.values()][:1], earlier

    def _refuse(self, call: Call, what: str) -> None:
        self._journal.fail(
            StoreError(
                f"{call.path!r} is called from several tasks with {what} that the journal cannot "
                "tell apart, so a resume could swap their results. Add something plain to the "
                "message, such as an id, or use a MapFlow."
            )
        )


def _fields_of(context: Any) -> dict[str, Any]:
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
