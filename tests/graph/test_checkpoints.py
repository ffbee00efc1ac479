"""A looping graph saves itself between passes, so that a resume skips the old ones."""

import math
import os
from random import Random

import pytest

from loopwright import (
    END,
    Graph,
    Paused,
    ReplayError,
    StoreError,
    Verdict,
    ask,
    node,
    route,
)
from loopwright.core.journal import loop_checkpoints
from loopwright.stores import SQLiteStore, read_run
from tests.support.journals import Wrapped
from tests.support.programs import Program
from tests.support.seeds import share

pytestmark = pytest.mark.anyio


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name, value in {"CALLS": 1, "ROUNDS": 1, "SHARE": 10**6}.items():
        monkeypatch.setattr(loop_checkpoints, name, value)
    with SQLiteStore(tmp_path / "runs.db") as store:
        yield {"store": store, "run_id": "run"}


def polisher(*more):
    async def write(draft: int = 0):
        if draft == 5:
            await ask("Go on?", returns=bool)
        return draft + 1

    async def judge(draft):
        return Verdict(False, f"not {draft}")

    async def decide(draft, verdict):
        return "write" if draft < 7 else END

    nodes = [node(write, output_name="draft"), node(judge, output_name="verdict"), *more]
    return Graph([*nodes, route(decide, targets=["write", END])], max_iterations=math.inf)


async def test_a_graph_goes_on_after_its_old_passes_were_pruned(run):
    store = run["store"]
    plain = await polisher().call({"draft": 0}, human=bool)
    with pytest.raises(Paused) as paused:
        await polisher().call({"draft": 0}, **run)
    assert (await store.prune(older_than=0)).entries > 0
    with pytest.raises(Paused):
        await polisher().resume("run", store=store)
    assert (await read_run("run", store=store)).result.output["draft"] == 5

    rewired = polisher(
        node(lambda draft: draft, name="log", output_name="logged", after_loop=False)
    )
    with pytest.raises(ReplayError, match="wiring have changed, and its early cycles"):
        await rewired.resume("run", store=store)
    fork = await polisher().fork("run", store=store, before="pass 6", human=bool)
    answers = {paused.value.questions[0].id: True}
    for result in (fork, await polisher().resume("run", store=store, answers=answers)):
        assert (result.output, result.completed, result.feedback) == (plain.output, False, "not 7")


class DyingAfterASave(Wrapped):
    """Stores the write that has a checkpoint and is then gone, so that no step is lost."""

    is_gone = False

    async def append(self, lease, entries):
        if not self.is_gone:
            await self.store.append(lease, entries)
            self.is_gone = any(key == "#checkpoint" for key, _ in entries)
        if self.is_gone:
            raise StoreError("The process has died.")


async def test_random_loops_go_on_from_every_checkpoint(run, anyio_backend):
    deaths = 0
    for seed in share(range(int(os.environ.get("LOOPWRIGHT_SEEDS", "8"))), anyio_backend):
        program = Program(seed)
        expected = program.expected()
        nodes = program.listing(Random(0))
        graph = Graph(nodes, entrypoint=program.entrypoint, max_iterations=10_000)
        program.restart()
        result = None
        while result is None:
            try:
                store = DyingAfterASave(run["store"])
                result = await graph.call({"x": 0}, store=store, run_id=str(seed))
            except StoreError:
                deaths += 1
        assert (result.output, program.log) == expected, seed
    assert deaths > 4
