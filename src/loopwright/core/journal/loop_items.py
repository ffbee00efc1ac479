"""Knowing which item of a user's loop a call was for.

`for user in users: await issue.call("voucher", context=user)` makes equal calls, which only their
order tells apart. If `users` is a set, another process has another order. The context alone does
not show that, since it may hold a request id that changes with every process. So a call's entry has
a hash of its loop's variables too.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from enum import Enum
from hashlib import sha256
from traceback import walk_stack
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

from ..kernel.call import Call
from ..runtime.task_code import frames_of, stored_fields
from ..runtime.tasks import EVENT_LOOPS, package_of
from ..runtime.threads import errand_of
from ..runtime.user_loops import Item, items_of_loops
from ..values.snapshot import SCALARS, fingerprint, hash_of_insides, snapshot
from .format.entries import Entry, load
from .journal import Journal, salt_of
from .lines import LINE
from .recipients import Recipients
from .record import CallRecord

if TYPE_CHECKING:
    from .keys import ChildKeys

ANOTHER_ITEM = (
    "its recorded result was for another item of the loop round it. Sort a set before you loop "
    "over it, and take items that change, such as rows or random ids, from a step"
)
_INVOKE = Call.invoke.__code__
_Sign = tuple[str | None, str | None]  # hashes of an item and of a recipient
_DEEPEST = 4
_MOST_PARTS = 32
_LONGEST = 500  # characters that a summary keeps as they are
# For each run, the summaries of the items that are still alive, by their `id()`.
_summaries: WeakKeyDictionary[Journal, dict[int, tuple[ref[Any], Any]]] = WeakKeyDictionary()


def item_fields(parent: CallRecord, call: Call) -> Entry:
    """Return, for the entry of the call that is beginning, hashes of its item and its recipient."""
    journal = parent.journal
    fields = {}
    if items := _items_of_caller(parent, journal.current_task()):
        fields["item"] = _hash_of(items, journal)
    if of_sets := [each for each in items if each.is_of_a_set]:  # another is surely another job
        fields["for"] = _hash_of(of_sets, journal)
    elif call.options and (recipient := Recipients(parent).hash_of(call)):
        fields["for"] = recipient
    return fields


def _hash_of(items: list[Item], journal: Journal) -> str:
    return fingerprint([salt_of(journal.header), *(each.value for each in items)])[:12]


def is_for_another(entry: Entry, fields: Entry) -> bool:
    """Say whether an entry's item and its recipient both differ. Either alone may mean nothing."""
    return all(
        name in fields and entry.get(name, fields[name]) != fields[name] for name in ("item", "for")
    )


def items_of_starter(journal: Journal) -> list[Item]:
    """Return the items of the loops in which the running task is starting another."""
    task = journal.current_task()  # a callback of the event loop has none
    return _items_in(_user_frames(frames_of(task)), journal) if task else []


def _items_of_caller(parent: CallRecord, task: object) -> list[Item]:
    frames = frames_of(task)
    next((frame for frame in frames if frame.f_code is _INVOKE), None)  # the call's own
    if (own := _user_frames(frames)) or task is parent.task:
        return _items_in(own, parent.journal)
    # The call is all that its task does: `call_sync`, `start` or `wait_for` has started it.
    if (errand := errand_of(task)) is not None:
        of_thread = _user_frames(frame for frame, _ in walk_stack(errand.frame))
        return _items_in(of_thread, parent.journal)
    line = LINE.get()
    return list(line.items) if line is not None and line.call is parent.call else []


def _user_frames(frames: Iterable[FrameType]) -> list[FrameType]:
    """Return the innermost run of frames that are not ours, within one call."""
    found: list[FrameType] = []
    for frame in frames:
        package = package_of(frame)
        if package == "loopwright" and (found or frame.f_code is _INVOKE):
            break
        if package != "loopwright" and package not in EVENT_LOOPS:
            found.append(frame)
    return found


def _items_in(frames: list[FrameType], journal: Journal) -> list[Item]:
    """Return the items that count, as summaries: a task's line must not keep its item alive."""
    items = (each for each in items_of_loops(frames) if _may_be_in_a_set(type(each.value)))
    return [each._replace(value=_first_summary(each, journal)) for each in items]


def _may_be_in_a_set(kind: type) -> bool:
    """A list or a dict may be changed by a step that a replay skips, and a time always differs."""
    is_ours = kind.__module__.startswith("loopwright.")
    return kind.__hash__ is not None and not (is_ours or issubclass(kind, float | datetime))


def _first_summary(taken: Item, journal: Journal) -> Any:
    """An object counts as the run first saw it, since a step may change it and a replay not."""
    item = taken.value
    if type(item) in SCALARS:
        return _summary(item)
    known = _summaries.setdefault(journal, {})
    if (key := id(item)) in known:
        return known[key][1]
    summary = _summary(item)
    if taken.is_of_a_set:  # where a swap is likelier than an attribute that means nothing
        summary = [summary, _all_names_in(item)]
    with suppress(TypeError):  # such as a tuple
        known[key] = ref(item, lambda _: known.pop(key, None)), summary
    return summary


def _all_names_in(item: Any) -> list[Any]:
    """Return the texts and whole numbers in an object's attributes, and in their closures."""
    try:
        held = list(object.__getattribute__(item, "__dict__").values())
    except AttributeError:
        return []
    for function in [each for each in (item, *held) if type(each) is FunctionType]:
        with suppress(ValueError):  # an empty cell
            held += [cell.cell_contents for cell in function.__closure__ or ()]
    return [_summary(each) for each in held if type(each) in (str, int)][:_MOST_PARTS]


def _summary(item: Any, depth: int = 0) -> Any:
    """Return little plain data that tells an item from others, and load nothing that is lazy.

    Nobody has handed the item to us. It may be a whole file, or a row that reads from a server.
    """
    kind = type(item)
    if kind is bytes or (kind is str and len(item) > _LONGEST):
        data = item if kind is bytes else item.encode(errors="replace")
        return sha256(data).hexdigest()
    if kind in SCALARS:
        return item
    if kind.__hash__ is None or depth == _DEEPEST:
        return None
    if parts := (item if issubclass(kind, tuple) else stored_fields(item)):
        return [_summary(part, depth + 1) for part in parts[:_MOST_PARTS]]
    if issubclass(kind, Enum) or not hasattr(kind, "__getattr__"):
        with suppress(Exception):  # no call may fail for what it was never given
            return [snapshot(item), hash_of_insides(item)]
    return None


def _signs_of(entry: Entry) -> list[_Sign]:
    """Return what a call is known by, the surest first. A recipient may change with the process."""
    item, recipient = entry.get("item"), entry.get("for")
    return [(item, recipient), (item, None)] if item else [(None, recipient)]


class RecordedItems:
    """Gives the equal calls of one task, in a resume, the segments that their items had."""

    def __init__(self, record: CallRecord, keys: ChildKeys) -> None:
        self._record = record
        self._journal = record.journal
        self._keys = keys
        self._indexes: dict[str, dict[_Sign, deque[str]]] = {}  # by name, once an order has changed
        self._displaced: dict[tuple[str, _Sign], Entry] = {}  # by the name and a sign that it had

    async def segment_for(self, call: Call, name: str, fields: Entry) -> str:
        signs = _signs_of(fields)
        entry = await self._entry_of(next(self._keys.upcoming(name)))
        recorded = _signs_of(entry or {})
        for sign in signs:
            if sign in recorded:
                break
            if entry is not None and (segment := await self._find(name, sign)):
                self._keys.pass_over(segment)
                return segment
            if (displaced := self._displaced.get((name, sign))) is not None:
                self._journal.raise_if_binding(call, displaced, ANOTHER_ITEM)
        if entry is not None:
            # A deploy may have changed the item. If the recorded one still comes, it has not.
            self._displaced |= {(name, sign): entry for sign in recorded if sign not in signs}
        return self._keys.numbered(name)

    async def _find(self, name: str, sign: _Sign) -> str | None:
        if name not in self._indexes:
            index = self._indexes[name] = {}
            segments = self._keys.upcoming(name)
            while (entry := await self._entry_of(segment := next(segments))) is not None:
                for each in _signs_of(entry):
                    index.setdefault(each, deque()).append(segment)
        found = self._indexes[name].get(sign)
        while found and self._keys.has_given(found[0]):
            found.popleft()
        return found[0] if found else None

    async def _entry_of(self, segment: str) -> Entry | None:
        key = f"{self._record.key}/{segment}"
        body = await self._journal.look(key)
        return None if body is None else load(self._journal.run_id, key, body)
