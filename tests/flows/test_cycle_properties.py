"""Random loops: one that is completed after waiting for something returns what was accepted."""

import random
from collections import Counter
from dataclasses import dataclass

import anyio
import pytest

from loopwright import (
    BestOf,
    Budget,
    BudgetExceeded,
    CycleFlow,
    Escalate,
    Result,
    Retry,
    SequentialFlow,
    Usage,
    Verdict,
    as_agent,
    current_cycle,
    partial_result,
)
from loopwright.stores import SQLiteStore
from tests.support.seeds import share

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.filterwarnings("ignore:.*before it can move on:loopwright.LoopwrightWarning"),
]

CYCLES = 6
PAID = Usage(requests=1)
WRAPPERS = [
    lambda loop: loop,
    lambda loop: SequentialFlow([Retry(loop)]),
    lambda loop: CycleFlow([loop], name="outer"),
]


WRITERS = [
    lambda write: write,
    lambda write: Escalate([write, write]),
    lambda write: BestOf(write, 1, judge=as_agent(len, blocking=False)),
]


@dataclass
class Round:
    draft: str
    reply: Verdict | str
    approves: bool
    meets_until: bool


def random_round(rng):
    approves = rng.random() < 0.25
    if rng.random() < 0.5:
        reply = Verdict(approves, "done? no", rng.choice([None, *range(5)]))
    else:
        reply = rng.choice(["Done.", "**DONE**"] if approves else ["Done? Not yet.", "Shorter."])
    return Round(f"draft {rng.randrange(8)}", reply, approves, rng.random() < 0.3)


class Case:
    """One random loop, whose parts note what they wrote and accepted."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.rounds = [random_round(rng) for _ in range(CYCLES)]
        self.rounds[0].reply = Verdict(self.rounds[0].approves, "more", 2)  # "best" needs a score
        self.written, self.accepted, self.scores = [], [], []
        self.abort_at = rng.randrange(12) if rng.random() < 0.3 else None
        self.waits_after_abort = rng.random() < 0.5
        self.budget = Budget(requests=rng.randint(1, 9)) if rng.random() < 0.3 else None
        self.is_watched, self.is_stored = rng.random() < 0.3, rng.random() < 0.1
        self.fail_at = rng.randrange(1, 10) if rng.random() < 0.2 else None
        has_observer = rng.random() < 0.85
        self.has_until = not has_observer or rng.random() < 0.4
        self.has_observer = has_observer
        loop = CycleFlow(
            [rng.choice(WRITERS)(self.write)],
            observer=self.judge if has_observer else None,
            until=self.until if self.has_until else None,
            break_match="first-line",
            cycles=rng.randint(1, CYCLES),
            patience=rng.choice([None, 1, 2]),
            returns=rng.choice(["steps", "observer", "best", "best"]) if has_observer else "steps",
            revise=rng.choice(["latest", "best"]) if has_observer else "latest",
            errors="stop",
        )
        self.flow = rng.choice(WRAPPERS)(loop)

    @property
    def round(self):
        return self.rounds[current_cycle().number - 1]

    async def abort_if_due(self):
        if self.fail_at == len(self.written) + len(self.scores):
            raise OSError
        if self.abort_at == 0:
            self.run.abort()
            if self.waits_after_abort:
                await anyio.sleep_forever()
        elif self.abort_at is not None:
            self.abort_at -= 1

    async def write(self, _):
        await self.abort_if_due()
        self.written.append(self.round.draft)
        return Result(self.round.draft, usage=PAID)

    async def judge(self, draft):
        await self.abort_if_due()
        self.accepted += [draft] * (self.round.approves and not self.has_until)
        self.scores.append(getattr(self.round.reply, "score", None))
        return Result(self.round.reply, usage=PAID)

    def until(self, draft):
        is_advice = self.round.reply == "Shorter."
        is_rejected = self.has_observer and not (self.round.approves or is_advice)
        self.accepted += [draft] * (self.round.meets_until and not is_rejected)
        return self.round.meets_until

    async def result(self, store):
        options = {"budget": self.budget, "store": store if self.is_stored else None}
        options["on_event"] = (lambda event: None) if self.is_watched else None
        async with self.flow.start("task", **options) as self.run:
            try:
                return await self.run.result()
            except BudgetExceeded as error:
                return partial_result(error)


def innermost_stop(result):
    inner = [step for step in result.steps if step.name in ("retry", "cycle")]
    return innermost_stop(inner[-1]) if inner else type(result.stopped).__name__


def check_history(case, loop):
    history = (loop.steps[0] if loop.name == "sequence" else loop).history
    assert [record.draft for record in history] == case.written
    assert [record.draft for record in history if record.done] == case.accepted
    assert [record.score for record in history][: len(case.scores)] == case.scores
    assert sum(record.usage.requests for record in history) == loop.usage.requests


async def test_a_completed_loop_returns_the_draft_that_was_accepted(tmp_path, anyio_backend):
    stops = Counter()
    async with SQLiteStore(tmp_path / "runs.db") as store:
        for seed in share(range(600), anyio_backend):
            case = Case(seed)
            result = await case.result(store)
            stops[innermost_stop(result)] += 1
            if result.completed:
                assert case.accepted == [result.output] == case.written[-1:], seed
            elif case.abort_at != 0:
                assert not case.accepted, seed
            if case.abort_at != 0:
                check_history(case, result.steps[0] if result.name == "outer" else result)
    ways = "Verdict", "Signal", "Until", "Limit", "Stall", "Budget", "Abort", "Error"
    assert all(stops[f"StoppedBy{way}"] >= 5 for way in ways), stops
