"""A live run's dealings with other processes: what it tells them, and what they leave for it."""

from __future__ import annotations

from contextlib import suppress

from ..kernel.call import Call
from ..layers.events.channels import add_channel
from ..values.errors import StoreError
from . import JOURNAL
from .event_log import EventLog
from .format.entries import Entry, dump
from .journal import Journal


class Correspondent:
    """Sends one run's notices, and fetches its answers and the wishes of its followers."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._pings = 0  # as many as have been looked into

    async def open(self, call: Call, *, is_nested: bool) -> None:
        """Begin, for a run whose journal has been read and not yet written to."""
        journal = self._journal
        journal.outer = JOURNAL.of(call)
        if not is_nested:
            journal.answers.notify = self.notify
            journal.answers.has_caller = "nested" in journal.header
        await self._fetch()
        journal.writer.after_beat = self._after_beat
        if journal.may_do_work(call):  # a mere replay has no news
            events = EventLog(journal, call)
            await events.open(is_new=not journal.header)
            journal.writer.events = events
            add_channel(call, events)

    def notify(self, key: str, body: Entry) -> None:
        """Write a notice soon."""
        if self._journal.redactions.rewrite is not None:
            body = self._journal.redactions.hide(body)
        self._journal.writer.put_last(key, dump(body))

    async def _after_beat(self) -> None:
        if not self._journal.idle.has_paused:  # which cancels every asker
            self._journal.answers.withdraw_abandoned()
        with suppress(StoreError):  # the next beat tries again
            await self._fetch()

    async def _fetch(self) -> None:
        journal = self._journal
        if (pings := journal.store.signals(journal.lease).pings) != self._pings:
            news = await journal.store.read_news(journal.lease)
            self._pings = pings
            journal.writer.is_followed = news.is_followed
            journal.answers.receive(news.answers)
