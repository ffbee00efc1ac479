"""Telling apart calls with equal messages that are for different people.

Equal calls may stand in for each other in a resume. But one with another `context=` or `memory=`
has a result that is someone else's, and so has one with another object in its message.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..kernel.call import Call
from ..layers.memory.forks import is_same_context
from ..layers.memory.memory import Memory, log_of
from ..values.errors import StoreError
from ..values.redaction import redact_plain
from ..values.snapshot import SCALARS, fingerprint, hash_of_insides, identity, snapshot
from .history import began_in_an_old_format
from .lines import Line

if TYPE_CHECKING:
    from .record import CallRecord


class Recipients:
    """Whom the children of one call are for."""

    def __init__(self, record: CallRecord) -> None:
        self._record = record
        self._journal = record.journal
        # By an object's id: its hashes, and the object, lest another get its address.
        self._hashes: dict[int, tuple[str, str, Any]] = {}
        # The first of some equal calls. With its line go its message and that one's identity.
        self._first_message: dict[str, tuple[Line, str, Any]] = {}
        self._first_options: dict[tuple[str, str], list[Any]] = {}

    def of(self, call: Call) -> str:
        """Return a hash of the call's own context and memory, or nothing if it has neither."""
        options = _own_options(call)
        if all(each is None for each in options):
            return ""
        return fingerprint([self._hashes_of(each)[0] for each in options])[:16]

    def refuse_if_mistakable(self, call: Call, name: str, line: Line) -> None:
        """Refuse a call that differs from an equal one only in what no journal can see."""
        if type(call.message) not in SCALARS and line.has_called:
            mine = identity(call.message)
            other, its, _ = self._first_message.setdefault(name, (line, mine, call.message))
            if other is not line and its != mine:
                self._refuse(call, "messages")
        if line.is_root or not (recipient := self.of(call)):
            return
        options = _own_options(call)
        first = self._first_options.setdefault((name, recipient), options)
        # An earlier release has let such calls through, and its run must still resume.
        if not all(map(self._are_alike, first, options)) and not began_in_an_old_format(
            self._record.call
        ):
            self._refuse(call, "contexts or memories")

    def _are_alike(self, one: Any, other: Any) -> bool:
        return is_same_context(one, other) or self._hashes_of(one)[1] == self._hashes_of(other)[1]

    def _hashes_of(self, given: Any) -> tuple[str, str, Any]:
        """Return a hash for the journal, and an exact one for this process.

        They are taken once, since the children may change the object, and a replay does not.
        """
        if (hashes := self._hashes.get(id(given))) is not None:
            return hashes
        if isinstance(given, Memory):
            lasting, exact = self._marks_of(given)
        else:
            # The settings of a client that it holds may change, and say nothing of a person.
            is_opaque = isinstance(snapshot(given), str)
            lasting = [given, hash_of_insides(given) if is_opaque else ""]
            exact = given
        header = self._journal.header
        salt = header.get("context_salt", header["nonce"])
        stored = fingerprint([salt, fingerprint(lasting, redact_plain)])  # a key may be renewed
        hashes = stored, identity(exact), given
        if type(given) not in SCALARS:
            self._hashes[id(given)] = hashes
        return hashes

    def _marks_of(self, memory: Memory) -> tuple[Any, Any]:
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


def _own_options(call: Call) -> list[Any]:
    """Return the call's context, and its memory or that one's id. What it inherits says nothing."""
    own = []
    for name in ("context", "memory"):
        given = call.options.get(name)
        if given is not None and call.parent is not None:
            above = (each.options[name] for each in call.parent.lineage() if name in each.options)
            given = None if next(above, None) is given else given
        own.append(given)
    context, memory = own
    return [context, getattr(memory, "id", memory)]
