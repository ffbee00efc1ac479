"""A batch's budget starts afresh in each call, so the same call again makes progress."""

import pytest

from loopwright import Budget, CycleFlow, LLMAgent
from loopwright.datasets import run_rows
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(("own", "requests"), [(None, [2, 4, 5, 5]), (3, [2, 3, 3, 3])])
async def test_the_same_budget_takes_a_stored_loop_further(tmp_path, own, requests):
    model, seen = ScriptedModel(lambda _: "more"), []
    flow = CycleFlow([LLMAgent(model=model)], cycles=5, budget=own and Budget(requests=own))
    async with SQLiteStore(tmp_path / "runs.db") as store:
        for _ in requests:
            summary = await run_rows(flow, [{"text": "a"}], store=store, budget=Budget(requests=2))
            seen.append(len(model.requests))
    assert (seen, summary.completed) == (requests, own is None)
