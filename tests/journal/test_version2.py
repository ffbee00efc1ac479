"""What release 0.2.0 stored still opens. If one of these fails, users' runs are stranded."""

import json
import shutil

import pytest

from loopwright import Cache, Memory
from loopwright.datasets import run_rows
from loopwright.stores import SQLiteStore, read_run
from tests.fixtures.kit2 import FOLDER, ROWS, RUNS, Kit, resume
from tests.support.conversations import assert_valid, texts

pytestmark = pytest.mark.anyio

EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture
def store(tmp_path):
    with SQLiteStore(shutil.copy(FOLDER / "runs.db", tmp_path), create=False) as store:
        yield store


@pytest.mark.parametrize("run_id", RUNS)
async def test_a_run_ends_as_it_did_in_that_release_and_repeats_no_effect(store, run_id):
    assert await resume(run_id, store) == EXPECTED[run_id]
    again = await resume(run_id, store)
    if run_id.endswith("paused"):  # a function that asks runs again, round its recorded answer
        again["ran"].pop("gate", None)
    assert again == EXPECTED[run_id] | {"ran": {}, "was steered": []}


async def test_every_run_is_listed_and_can_be_read_without_its_flow(store):
    for run_id in RUNS:
        flow, ending = run_id.split()
        info, run = await store.run(run_id), await read_run(run_id, store=store)
        assert (info.status, info.tags) == (ending.replace("killed", "running"), {"flow": flow})
        assert len(run.questions) == (ending == "paused")
        if ending == "finished":
            expected = EXPECTED[run_id]
            assert run.result.output == expected["output"]
            assert run.result.usage.requests == expected["requests"]


async def test_a_finished_loop_has_its_history(store):
    result = await Kit().refine.resume("refine finished", store=store)
    assert [cycle.draft for cycle in result.history] == ["draft 1", "draft 2", "draft 3"]
    assert [cycle.score for cycle in result.history] == [0, 0, 1]


async def test_a_message_that_waited_in_the_store_is_taken(store):
    kit = Kit("paused")
    [question] = (await read_run("steered paused", store=store)).questions
    await kit.steered.resume("steered paused", store=store, answers={question.id: True})
    assert "And kind." in kit.requests[-1].messages[-1].text


@pytest.mark.parametrize("kind", ["rewound", "saved"])
async def test_a_rewound_memory_goes_on_and_no_replay_brings_anything_back(store, kind):
    kit, memory = Kit(), store.memory("rewound")
    if kind == "saved":
        memory = Memory.from_json((FOLDER / "memory.json").read_bytes())
    for text in ("One", "Tow", "Two"):
        await kit.chat.resume(f"{kind} {text}", store=store, memory=memory)
    assert not kit.ran
    await kit.chat.call("Three", memory=memory)
    assert texts(kit.requests[0].messages) == ["One", "draft 1", "Two", "draft 2", "Three"]
    runs = [entry.run_id for entry in await memory.transcript() if entry.agent == "chat"]
    assert runs == [*[f"{kind} One"] * 2, *[f"{kind} Two"] * 2, None, None]


async def test_a_saved_memory_takes_the_rest_of_its_paused_run_once(store):
    kit, memory = Kit("paused"), Memory.from_json((FOLDER / "memory.json").read_bytes())
    [question] = (await read_run("saved desk", store=store)).questions
    await kit.desk.resume("saved desk", store=store, memory=memory, answers={question.id: True})
    assert kit.ran == {"gate": 1, "billing": 1}
    assert_valid(memory["desk"])
    said = texts(memory["desk"])
    assert [said.count(text) for text in ("Refund", "refunded", "Refunded.")] == [1, 1, 1]


async def test_the_cache_hits(tmp_path):
    kit, cache = Kit(), Cache(shutil.copytree(FOLDER / "cache", tmp_path / "cache"), "replay")
    results = [
        await flow.call("Write", cache=cache) for flow in (kit.refine, kit.samples, kit.desk)
    ]
    assert [result.output for result in results] == ["draft 3", ["draft 1"] * 2, "Refunded."]
    assert not kit.requests


@pytest.mark.parametrize("name", ["batch.jsonl", "batch.csv"])
async def test_a_batch_keeps_its_finished_rows_and_runs_only_a_new_one(tmp_path, name):
    kit, out = Kit(), tmp_path / name
    shutil.copy(FOLDER / name, out)
    rows = [*ROWS, {"id": "009", "text": "new"}]
    summary = await run_rows(kit.triage, rows, message="text", key="id", out=out)
    assert (summary.completed, kit.ran) == (3, {"sorter": 1})
    assert out.read_text(encoding="utf-8").count("draft 1") == 3


async def test_a_batch_finds_its_rows_in_the_store(store, tmp_path):
    kit, out = Kit(), tmp_path / "new.jsonl"
    summary = await run_rows(kit.triage, ROWS, message="text", key="id", out=out, store=store)
    assert (summary.completed, kit.ran) == (2, {})
