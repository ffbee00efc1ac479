"""What every store does."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from loopwright import (
    ConfigError,
    LLMAgent,
    OwnershipError,
    RunAbortedError,
    StoreError,
    UnknownRunError,
)
from loopwright.stores import open_store
from loopwright.testing import ScriptedModel
from tests.support.stores import pairs, sql, together

pytestmark = pytest.mark.anyio

AWKWARD = [
    "",
    "nul\0inside",
    "lone \ud800 surrogate",
    "\ud83d\ude00",
    "😀",
    "\\ud800",
    "\\x00",
    "é",
    "e\u0301",
    "É",
    "'; DROP TABLE loopwright_runs; -- %s ? {now}\n",
    random.Random(1).randbytes(10_000).hex(),
]


async def test_a_claim_creates_a_run(store):
    lease = await store.claim("job", flow="refine")
    assert (lease.run_id, lease.before.status) == ("job", "pending")
    info = await store.run("job")
    assert (info.run_id, info.flow, info.status) == ("job", "refine", "running")
    assert abs(info.created - datetime.now(UTC)) < timedelta(minutes=1)
    assert info.updated >= info.created


@pytest.mark.parametrize("status", ["pending", "paused", "failed", "cancelled", "finished"])
async def test_a_released_run_can_be_claimed_again(store, status):
    first = await store.claim("job", flow="refine")
    await store.release(first, status)
    second = await store.claim("job", flow="another")
    assert second.epoch > first.epoch
    assert (second.before.status, second.before.flow) == (status, "refine")
    assert (await store.run("job")).status == ("finished" if status == "finished" else "running")


@pytest.mark.parametrize("method", ["claim", "run", "abort", "delete"])
async def test_an_unknown_run_is_named(store, method):
    with pytest.raises(UnknownRunError, match="no run 'nope'"):
        await getattr(store, method)("nope")
    assert await store.runs() == []


async def test_entries_keep_the_order_of_their_first_write(store):
    lease, other = await store.claim("job", flow="f"), await store.claim("other", flow="f")
    await store.append(lease, [("z", "1"), ("a", "2"), ("z", "3")])
    await store.append(other, [("a", "not mine")])
    before = await store.find("job", "a")
    assert await store.append(lease, [("m", "4"), ("a", "5")]) is False
    assert await pairs(store, "job") == [("z", "3"), ("a", "5"), ("m", "4")]
    assert await store.find("job", "a") == (before.position, "a", "5")
    assert await store.find("job", "missing") is None
    assert await store.find("nope", "a") is None
    assert await store.read("nope") == []


async def test_entries_are_read_in_pages(store):
    entries = [(f"k{-n}", str(n)) for n in range(25)]
    await store.append(await store.claim("job", flow="f"), entries)
    pages, after = [], 0
    while page := await store.read("job", after=after, limit=10):
        pages.append([row[1:] for row in page])
        after = page[-1].position
    assert pages == [entries[:10], entries[10:20], entries[20:]]


async def test_long_keys_large_bodies_and_every_printable_character_survive(store):
    printable = "".join(map(chr, range(32, 127)))
    entries = [(AWKWARD[-1], "x" * 6_000_000), (printable, printable), ("NULL", "")]
    await store.append(await store.claim("job", flow="f"), entries)
    assert await pairs(store, "job") == entries
    for key, body in entries:
        assert (await store.find("job", key)).body == body


@pytest.mark.parametrize("bad", ["\0", "\ud800"], ids=ascii)
async def test_an_append_is_all_or_nothing(store, bad):
    lease = await store.claim("job", flow="f")
    with pytest.raises(StoreError, match="'b' is not printable ASCII"):
        await store.append(lease, [("a", "good"), ("b", bad)])
    assert await pairs(store, "job") == []


async def test_any_text_serves_as_an_id_a_name_or_a_memory(store):
    for text in AWKWARD:
        await store.claim(text, flow=text)
        seen = await store.read_log(text)
        assert await store.write_log(text, seen, [ascii(text)], remove=[], generation="g")
    assert [(run.run_id, run.flow) for run in await store.runs()] == [(t, t) for t in AWKWARD]
    for text in AWKWARD:
        assert (await store.read_log(text)).rows == [(1, ascii(text))]


async def test_runs_are_listed_oldest_first_and_by_status(store):
    for run_id, status in [("c", "paused"), ("a", "failed"), ("b", "paused")]:
        await store.release(await store.claim(run_id, flow="f"), status)
    assert [run.run_id for run in await store.runs()] == ["c", "a", "b"]
    assert [run.run_id for run in await store.runs(status="paused")] == ["c", "b"]
    with pytest.raises(ConfigError, match="Did you mean 'paused'"):
        await store.runs(status="pause")


async def test_an_id_that_is_not_text_is_refused(store):
    with pytest.raises(ConfigError, match="must be text, not int"):
        await store.run(42)


async def test_an_abort_reaches_the_owner_and_is_final(store):
    lease = await store.claim("job", flow="f")
    await store.abort("job")
    assert await store.append(lease, [("last", "effect")]) is True
    assert await store.append(lease, []) is True
    await store.release(lease, "finished")
    assert (await store.run("job")).status == "aborted"
    assert await pairs(store, "job") == [("last", "effect")]
    with pytest.raises(RunAbortedError, match="'job'"):
        await store.claim("job", force=True)


async def test_a_finished_run_cannot_be_aborted(store):
    await store.release(await store.claim("job", flow="f"), "finished")
    await store.abort("job")
    assert (await store.run("job")).status == "finished"


async def test_deleting_removes_one_run_and_its_journal(store, location):
    keep, lease = await store.claim("keep", flow="f"), await store.claim("job", flow="f")
    await store.append(keep, [("a", "kept")])
    await store.append(lease, [("a", "gone")])
    with pytest.raises(OwnershipError):
        await store.delete("job")
    await store.release(lease, "failed")
    await store.delete("job")
    assert [run.run_id for run in await store.runs()] == ["keep"]
    assert sql(location, "SELECT body FROM loopwright_entries") == [("kept",)]


async def test_one_refusal_does_not_disturb_simultaneous_writes(store):
    leases = await together(*(store.claim(f"job {n}", flow="f") for n in range(40)))
    await store.release(leases[7], "failed")
    outcomes = await together(*(store.append(lease, [("k", lease.run_id)]) for lease in leases))
    assert isinstance(outcomes.pop(7), OwnershipError)
    assert outcomes == [False] * 39
    for n in range(40):
        assert await pairs(store, f"job {n}") == ([] if n == 7 else [("k", f"job {n}")])


async def test_simultaneous_first_starts_create_one_store(location):
    stores = [open_store(location) for _ in range(8)]
    await together(*(store.claim(f"{n}", flow="f") for n, store in enumerate(stores)))
    assert sorted(run.run_id for run in await stores[0].runs()) == list("01234567")
    for store in stores:
        await store.aclose()


async def test_a_missing_store_can_be_left_uncreated(location, store):
    with open_store(location, create=False) as reader:
        for _ in range(2):
            with pytest.raises(StoreError, match=r"There is no (loopwright )?store"):
                await reader.runs()
        await store.claim("job", flow="f")
        assert len(await reader.runs()) == 1


async def test_a_newer_format_is_refused_and_left_alone(store, location):
    await store.claim("job", flow="f")
    await store.aclose()
    postgres = "://" in location
    sql(location, ("UPDATE loopwright_format SET " if postgres else "PRAGMA user_") + "version=4")
    with pytest.raises(StoreError, match=r"format 4.*Upgrade loopwright"):
        await store.claim("new", flow="f")
    assert sql(location, "SELECT id FROM loopwright_runs") == [("job",)]


async def test_a_conversation_continues_from_the_store(location):
    model = ScriptedModel(["one", "two", "three"])
    chat = LLMAgent(name="chat", model=model)
    for memory_id, text in [("ann", "nul\0"), ("bob", "hello"), ("ann", "again")]:
        async with open_store(location) as store:
            await chat.call(text, memory=store.memory(memory_id))
    assert [message.text for message in model.requests[2].messages] == ["nul\0", "one", "again"]
