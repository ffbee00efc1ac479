"""Runs that sleep and ask, each with a follower, under two supervisors that come and go."""

import asyncio
import random
import time
from collections import Counter

from loopwright import (
    AnswerError,
    CallFinished,
    QuestionAsked,
    SequentialFlow,
    as_agent,
    ask,
    read_result,
    sleep,
    supervise,
)
from loopwright.stores import SQLiteStore

LONGEST_SLEEP = 2.0  # seconds; a run is put down for about half of its sleeps
EXPIRY = 1.5


class Sleepers:
    def __init__(self, store: SQLiteStore, seed: int) -> None:
        self.store, self.dice = store, random.Random(seed)
        self.problems: list[str] = []
        self.tally: Counter[str] = Counter()
        self._woke: Counter[str] = Counter()
        self._not_before: dict[str, float] = {}
        wake = as_agent(self._wake, name="wake", at_most_once=True)
        self.flow = SequentialFlow([self._nap, wake, self._decide], name="sleeper")

    async def _nap(self, marker: str) -> str:
        seconds = self.dice.random() * LONGEST_SLEEP  # another at each resume, which must not count
        self._not_before[marker] = min(time.time() + seconds, self._not_before.get(marker, 2**62))
        await sleep(seconds)
        return marker

    async def _wake(self, marker: str) -> str:
        self._woke[marker] += 1
        if (early := self._not_before[marker] - time.time()) > 0.01:
            self.problems.append(f"a sleep ended early: {marker}, by {early:.2f} s")
        return marker

    async def _decide(self, marker: str) -> str:
        return await ask(marker, expires=EXPIRY, default="expired")

    async def run(self, markers: list[str]) -> None:
        supervisors = [asyncio.create_task(self._supervise_in_spells()) for _ in range(2)]
        try:
            await asyncio.gather(*map(self._attend, markers))
        finally:
            for task in supervisors:
                task.cancel()
            await asyncio.wait(supervisors)
        for task in supervisors:
            if not task.cancelled():
                self.problems.append(f"a supervisor failed: {task.exception()!r}")

    async def _supervise_in_spells(self) -> None:
        while True:
            try:
                async with asyncio.timeout(0.5 + 2 * self.dice.random()):
                    await supervise([self.flow], store=self.store)
            except TimeoutError:
                self.tally["supervisors stopped"] += 1

    async def _attend(self, marker: str) -> None:
        """Submit a run, follow it to its end, and answer it at about the time that it expires."""
        store, wanted, events = self.store, None, []
        await self.flow.submit(marker, store=store, run_id=marker)
        while True:
            has_ended = (await store.run(marker)).status in ("finished", "failed")
            after = events[-1].position if events else 0
            events += [event async for event in store.follow(marker, after=after)]
            if has_ended:
                break
            asked = [event.question for event in events if isinstance(event, QuestionAsked)]
            if asked and wanted is None:
                wanted = await self._answer(marker, asked[0].id)
            await asyncio.sleep(0.2)
        result = await read_result(marker, store=store)
        self.tally[f"sleepers {result.output}"] += 1
        # An answer that the store took must count, however close to its expiry.
        if (result.output, self._woke[marker]) != (wanted or "expired", 1):
            self.problems.append(f"a sleeper went wrong: {result!r}, woken {self._woke[marker]}")
        whole = [event.position async for event in store.follow(marker)]
        if [event.position for event in events] != whole or type(events[-1]) is not CallFinished:
            self.problems.append(f"a follower has a gap or a repeat: {marker}")

    async def _answer(self, marker: str, question_id: str) -> str:
        await asyncio.sleep(self.dice.random() * 1.5 * EXPIRY)
        try:
            await self.store.answer(marker, {question_id: "answered"})
        except AnswerError:
            return "expired"
        return "answered"
