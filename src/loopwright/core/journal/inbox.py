"""Keeping a run's messages in its journal, and fetching those that were sent to its store."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from ..kernel.call import Call
from ..kernel.scope import Handler
from ..layers.inbox import Inbox
from ..values.errors import ConfigError
from .format.codec import PLAIN, Unstorable
from .format.entries import ROOT, Entry, dump
from .store import Store

if TYPE_CHECKING:
    from .journal import Journal


def encode_sent(message: Any) -> Entry:
    """Return the stored form of a message that is sent to a run."""
    try:
        return PLAIN.encode(message, None)[0]
    except Unstorable:
        raise ConfigError(
            f"A {type(message).__name__} cannot be sent to a stored run. "
            "Send a text, a Message or a plain JSON value."
        ) from None


async def send_to(store: Store, run_id: str, message: Any) -> None:
    await store.post(run_id, dump(encode_sent(message)))


async def left_in_store(store: Store, run_id: str, fetched: int) -> list[Any]:
    """Return the messages that were sent to the store, and that the run has not fetched.

    `fetched` is the position of the last that it has. A cancellation may have come before the
    store was told so.
    """
    rows = await store.read_inbox(run_id, after=fetched)
    return [PLAIN.decode(json.loads(body), None) for _, body in rows]


def receiving(journal: Journal, inbox: Inbox, proceed: Handler) -> Handler:
    """The layer that gives a run's inbox the messages of earlier runs, and records new ones."""

    async def run(call: Call) -> Any:
        assert call.recorder is not None
        await RecordedInbox(journal, inbox, call.recorder.key).open()
        return await proceed(call)

    return run


class RecordedInbox:
    """An `InboxLog` with an entry for each message.

    A message from the store is acknowledged there only once its entry is stored, and the entry
    holds its position. So a crash between the two neither loses it nor fetches it again.
    """

    def __init__(self, journal: Journal, inbox: Inbox, key: str) -> None:
        self._journal = journal
        self._inbox = inbox
        self._key = key
        self._store = journal.store if key == ROOT else None

    async def open(self) -> None:
        inbox = self._inbox
        known = list[Entry]()
        while (entry := await self._journal.find(self._key_of(len(known)))) is not None:
            known.append(entry)
        early, inbox.messages = inbox.messages, [PLAIN.decode(entry, None) for entry in known]
        inbox.takers = {n: entry["taker"] for n, entry in enumerate(known) if entry["taker"]}
        inbox.unread = set(range(len(known))) - inbox.takers.keys()
        # A step that starts a run of its own runs again on a resume, and sends the same again.
        inbox.repeats = [] if self._key == ROOT else inbox.messages[:]
        inbox.log = self
        inbox.position = max((entry["position"] for entry in known), default=0)
        for message in early:
            inbox.add(message)
        if self._store is not None and inbox.position:
            await self._store.acknowledge(self._journal.lease, inbox.position)

    def note(self, number: int, message: Any, taker: str | None) -> None:
        entry = encode_sent(message) | {"taker": taker, "position": self._inbox.position}
        self._journal.note(self._key_of(number), entry)

    def has_news(self) -> bool:
        store = self._store
        return store is not None and store.signals(self._journal.lease).sent > self._inbox.position

    async def fetch(self) -> None:
        store = self._store
        journal = self._journal
        if store is None or not self.has_news():
            return
        for position, body in await store.read_inbox(journal.run_id, after=self._inbox.position):
            if position > self._inbox.position:  # a parallel loop may have fetched it meanwhile
                self._inbox.position = position
                self._inbox.add(PLAIN.decode(json.loads(body), None))
        await journal.writer.flush()
        await store.acknowledge(journal.lease, self._inbox.position)

    def _key_of(self, number: int) -> str:
        return f"{self._key}#sent-{number + 1}"
