"""Messages to a run: in order, bounded, and never lost to the run's end."""

import json

import pytest

from loopwright import (
    ConfigError,
    InboxFullError,
    Message,
    OwnershipError,
    RunAbortedError,
    RunFinishedError,
    UnknownRunError,
)
from loopwright.stores import open_store
from tests.support.stores import sql, together

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("empty_store_file")]


async def test_messages_wait_in_order_until_they_are_acknowledged(store):
    lease = await store.claim("job", flow="f")
    assert [await store.post("job", body) for body in "abc"] == [1, 2, 3]
    assert await store.read_inbox("job", after=1) == [(2, "b"), (3, "c")]
    await store.acknowledge(lease, 2)
    await store.acknowledge(lease, 1)
    await store.release(lease, "paused")
    await store.post("job", "d")
    assert await store.read_inbox("job") == [(3, "c"), (4, "d")]


async def test_the_owner_hears_of_messages_and_pings_with_each_write(store):
    lease = await store.claim("job", flow="f")
    await store.post("job", "a")
    await store.ping("job")
    await store.ping("job")
    assert store.signals(lease) == (0, 0)
    await store.append(lease, [])
    assert store.signals(lease) == (1, 2)
    assert store.signals(await store.claim("job", force=True)) == (1, 2)


async def test_send_takes_what_a_journal_can_hold(store):
    await store.claim("job", flow="f")
    for message in ["shorter é\0", {"amount": 4}, Message.user("Hi")]:
        await store.send("job", message)
    text, data, message = (json.loads(body) for _, body in await store.read_inbox("job"))
    assert (text, data) == ({"value": "shorter é\0"}, {"value": {"amount": 4}})
    assert (message["form"], message["value"]["text"]) == ("Message", "Hi")
    for message, complaint in [(object(), "cannot be sent"), ("x" * 10_000_000, "at most")]:
        with pytest.raises(ConfigError, match=complaint):
            await store.send("job", message)


async def test_an_unknown_finished_or_aborted_run_refuses(store):
    await store.release(await store.claim("done", flow="f"), "finished")
    await store.claim("done")  # a replay takes no messages either
    await store.claim("stopped", flow="f")
    await store.abort("stopped")
    errors = await together(*(store.send(run_id, "x") for run_id in ["nope", "done", "stopped"]))
    assert list(map(type, errors)) == [UnknownRunError, RunFinishedError, RunAbortedError]


async def test_a_full_inbox_refuses_until_the_run_takes_some(store):
    lease = await store.claim("job", flow="f")
    outcomes = await together(*(store.post("job", f"{n}") for n in range(101)))
    assert [type(each) for each in outcomes if not isinstance(each, int)] == [InboxFullError]
    await store.acknowledge(lease, 1)
    assert await store.post("job", "more") == 101


async def test_a_message_that_races_with_the_end_is_unread_or_refused(store, location):
    async def finish(lease):
        await store.release(lease, "finished")
        return await store.read_inbox(lease.run_id)

    async with open_store(location) as other:
        for early in range(0, 12, 3):
            lease = await store.claim(run_id := f"job {early}", flow="f")
            calls = [(other, store)[n % 2].post(run_id, f"{n}") for n in range(12)]
            calls.insert(early, finish(lease))
            outcomes = await together(*calls)
            unread = outcomes.pop(early)
            accepted = [(at, f"{n}") for n, at in enumerate(outcomes) if isinstance(at, int)]
            assert unread == sorted(accepted)
            assert all(isinstance(each, int | RunFinishedError) for each in outcomes)
            with pytest.raises(RunFinishedError):
                await other.post(run_id, "late")


async def test_a_run_that_was_taken_over_or_has_failed_takes_messages(store):
    lease = await store.claim("job", flow="f")
    successor = await store.claim("job", force=True)
    await store.post("job", "a")
    with pytest.raises(OwnershipError):
        await store.acknowledge(lease, 1)
    await store.release(successor, "failed")
    assert await store.post("job", "b") == 2


async def test_a_deleted_run_takes_its_messages_along(store, location):
    await store.release(await store.claim("job", flow="f"), "paused")
    await store.send("job", "a secret")
    await store.delete("job")
    assert sql(location, "SELECT * FROM loopwright_inbox") == []
