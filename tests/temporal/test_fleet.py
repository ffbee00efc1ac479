"""Starting runs, and following them by id."""

import signal
import time
from dataclasses import dataclass

import anyio
import pytest

from loopwright import (
    AnswerError,
    BroadcastFlow,
    Budget,
    BudgetExceeded,
    ConfigError,
    CycleFlow,
    LLMAgent,
    LoopwrightError,
    MapFlow,
    Paused,
    ReplayError,
    Result,
    RunAbortedError,
    SequentialFlow,
    StoppedByAbort,
    StoreError,
    UnknownRunError,
    Usage,
    ask,
    current_call,
    partial_result,
)
from loopwright.core.runtime.background import in_background
from loopwright.stores import SQLiteStore
from loopwright.temporal import Fleet, TemporalError, Worker
from loopwright.testing import ScriptedModel
from tests.support.services import Temporal, free_port
from tests.support.stores import together

pytestmark = [pytest.mark.anyio, pytest.mark.services]


@dataclass
class Order:
    number: int


async def shout(text):
    return text.upper()


async def outcome(fleet, flow, message, **options):
    return await fleet.result(await fleet.start(flow, message, **options))


async def questions_of(fleet, run_id):
    with pytest.raises(Paused) as paused:
        await fleet.result(run_id)
    return paused.value.questions


async def test_a_result_has_its_output_usage_and_steps(site, fleet):
    async def following(order: Order) -> Result[Order]:
        return Result(Order(order.number + current_call().context), usage=Usage(3, 4, 0, 1, 0.5))

    flow = CycleFlow([following], cycles=2)
    async with Worker({"renamed": flow}, **site, context=10):
        run_id = await fleet.start("renamed", Order(1))
        result = await fleet.result(run_id, returns=Order)
    assert (result.output, result.run_id, result.cycles) == (Order(21), run_id, 2)
    assert result.usage == Usage(6, 8, 0, 2, 1.0)
    assert [step.output for step in result.steps] == [{"number": 11}, {"number": 21}]
    with pytest.raises(ConfigError, match="does not fit returns="):
        await fleet.result(run_id, returns=int)


@pytest.mark.parametrize("run_id", ["job", "nul\0 lone \ud800" + "x" * 2000], ids=["plain", "odd"])
async def test_starting_one_id_many_times_gives_one_run(site, fleet, store, run_id):
    calls = []

    async def once(message):
        calls.append(message)
        return "done"

    async with Worker([once], **site):
        outcomes = await together(*(outcome(fleet, "once", "a", run_id=run_id) for _ in range(5)))
        outcomes.append(await outcome(fleet, "once", "a", run_id=run_id))
        with pytest.raises(ReplayError):
            await fleet.start("once", "b", run_id=run_id)
    assert [result.output for result in outcomes] == ["done"] * 6
    assert (calls, len(await store.runs())) == (["a"], 1)


async def test_five_megabytes_go_by_way_of_the_store_alone(site, fleet):
    from temporalio.client import Client

    client = await in_background(lambda: Client.connect(site["temporal"]))
    site["temporal"], message = client, "private " * 655_360
    async with Worker([shout], **site):
        assert (await outcome(Fleet(**site), "shout", message, run_id="big")).output == (
            message.upper()
        )
    history = await in_background(
        client.get_workflow_handle(f"{site['task_queue']}/big").fetch_history
    )
    recorded = b"".join(event.SerializeToString() for event in history.events)
    assert b"big" in recorded and b"private" not in recorded.lower()


async def test_an_error_arrives_with_its_path_and_is_not_retried(site, fleet):
    tries = []

    async def fragile(text):
        tries.append(text)
        if len(tries) == 1:
            raise ValueError("no good")
        return text

    async with Worker([SequentialFlow([shout, fragile], name="flow")], **site):
        with pytest.raises(ValueError, match="no good") as caught:
            await outcome(fleet, "flow", "a", run_id="job")
        assert caught.value.__notes__ == ["in step flow/fragile"]
        assert (partial_result(caught.value).output, tries) == ("A", ["A"])
        await fleet.resume("job")
        assert (await fleet.result("job")).output == "A"


async def test_a_validation_error_keeps_its_path_and_stays_out_of_temporal(site, fleet):
    from pydantic import TypeAdapter, ValidationError
    from temporalio.client import Client

    async def parse(text):
        return TypeAdapter(int).validate_python(text)

    async with Worker([SequentialFlow([parse], name="flow")], **site):
        with pytest.raises(ValidationError, match="private") as caught:
            await outcome(fleet, "flow", "private", run_id="job")
    assert caught.value.__notes__ == ["in step flow/parse"]
    client = await in_background(lambda: Client.connect(site["temporal"]))
    assert "private" not in await in_background(
        client.get_workflow_handle(f"{site['task_queue']}/job").result
    )


async def test_a_step_that_exits_is_not_retried_and_spares_its_worker(site):
    calls, fleet = [], Fleet(**site, attempts=3)

    async def leave(message):
        calls.append(message)
        raise SystemExit(2)

    async with Worker([leave, shout], **site):
        with pytest.raises(LoopwrightError, match=r"sys\.exit"):
            await outcome(fleet, "leave", 1)
        assert (await outcome(fleet, "shout", "a")).output == "A"
    assert calls == [1]


async def test_a_memory_id_that_is_no_text_is_refused(fleet, store):
    with pytest.raises(ConfigError, match="memory_id"):
        await fleet.start("chat", "a", memory_id=0)
    assert await store.runs() == []


async def test_collected_failures_can_be_retried(site, fleet):
    failures = [ValueError("once")]

    async def fragile(item):
        if failures:
            raise failures.pop()
        return item

    async with Worker([MapFlow(fragile, errors="collect", name="each")], **site):
        assert (await outcome(fleet, "each", [1], run_id="job")).output != [1]
        await fleet.resume("job", retry_failed=True)
        assert (await fleet.result("job")).output == [1]


async def test_a_result_that_cannot_be_stored_is_not_retried(site, fleet):
    calls = []

    async def opaque(message):
        calls.append(message)
        return object()

    async with Worker([opaque], **site):
        with pytest.raises(StoreError, match="cannot be stored"):
            await outcome(fleet, "opaque", 1)
    assert calls == [1]


async def test_a_flow_that_no_longer_fits_its_run_says_so(site, fleet):
    async with Worker([SequentialFlow([shout, ask], name="flow")], **site):
        [question] = await questions_of(fleet, await fleet.start("flow", "a", run_id="job"))
    async with Worker([SequentialFlow([str.strip, ask], name="flow")], **site):
        await fleet.resume("job", answers={question.id: "b"})
        with pytest.raises(ReplayError, match="no longer fits"):
            await fleet.result("job")


async def test_an_unknown_flow_lists_the_known_ones(site, fleet):
    async with Worker([shout], **site):
        with pytest.raises(ConfigError, match="no flow 'shot', only 'shout'"):
            await outcome(fleet, "shot", "a")


async def test_a_worker_with_another_store_says_so(site, fleet, tmp_path):
    with SQLiteStore(tmp_path / "other.db") as other:
        async with Worker([shout], **site | {"store": other}):
            with pytest.raises(UnknownRunError, match="must share one store"):
                await outcome(fleet, "shout", "a")


@pytest.mark.parametrize("method", ["result", "resume", "questions", "cancel", "abort"])
async def test_an_unknown_run_is_named(fleet, method):
    with pytest.raises(UnknownRunError, match="'nope'"):
        await getattr(fleet, method)("nope")


async def test_an_unreachable_server_is_a_clear_error(site, store):
    site["temporal"] = f"127.0.0.1:{free_port()}"
    for attempt in Fleet(**site).start("shout", "a"), Worker([shout], **site).run():
        with pytest.raises(TemporalError, match=f"cannot be reached at {site['temporal']}"):
            await attempt
    assert await store.runs() == []


async def test_temporals_own_settings_apply(site, monkeypatch):
    del site["temporal"]
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "missing")
    for attempt in Fleet(**site).start("shout", "a"), Worker([shout], **site).run():
        with pytest.raises(TemporalError, match="missing is not found"):
            await attempt
    monkeypatch.setenv("TEMPORAL_API_KEY", "hunter2")  # which turns TLS on; this server has none
    with pytest.raises(TemporalError, match="cannot be reached") as caught:
        await Fleet(**site).start("shout", "a")
    assert "hunter2" not in str(caught.value)


async def test_a_paused_run_holds_no_worker_and_takes_answers_one_at_a_time(site, fleet):
    async def approve(text):
        return await ask(text, returns=bool)

    both = BroadcastFlow([ask, approve], name="both")
    async with Worker([both, shout], **site, concurrency=1):
        name, approval = await questions_of(fleet, await fleet.start("both", "Well?", run_id="job"))
        assert (await outcome(fleet, "shout", "a")).output == "A"
        with pytest.raises(AnswerError, match="no question 'nope'"):
            await fleet.resume("job", answers={"nope": 1})
        await fleet.resume("job", answers={approval.id: "no"})
        with pytest.raises(AnswerError, match="bool"):
            await fleet.result("job")
        await fleet.resume("job", answers={name.id: "Ann"})
        assert await questions_of(fleet, "job") == (approval,)
        await fleet.resume("job", answers={approval.id: True})
        assert (await fleet.result("job")).output == ["Ann", True]


async def test_simultaneous_answers_are_all_acted_on(site, fleet):
    async with Worker([MapFlow(ask, name="each")], **site):
        questions = await questions_of(fleet, await fleet.start("each", [*"abcdef"], run_id="job"))
        await together(*(fleet.resume("job", answers={q.id: q.text * 2}) for q in questions))
        assert (await fleet.result("job")).output == [letter * 2 for letter in "abcdef"]


async def test_a_larger_budget_goes_further(site, fleet):
    model = ScriptedModel(lambda _: "more")
    writer = LLMAgent(name="writer", model=model)
    async with Worker([SequentialFlow([writer] * 3, name="flow")], **site):
        with pytest.raises(BudgetExceeded):
            await outcome(fleet, "flow", "a", run_id="job", budget=Budget(requests=2))
        result = await outcome(fleet, "flow", "a", run_id="job", budget=Budget(requests=3))
    assert result.usage.requests == len(model.requests) == 3


async def test_runs_share_a_stored_memory(site, fleet, store):
    model = ScriptedModel(["one", "two"])
    async with Worker([LLMAgent(name="chat", model=model)], **site):
        for text in "first", "second":
            await outcome(fleet, "chat", text, memory_id="ann")
    assert [message.text for message in model.requests[1].messages] == ["first", "one", "second"]
    assert "second" in repr(await store.memory("ann").transcript())


async def test_a_cancelled_run_can_resume_and_an_aborted_one_cannot(site, fleet):
    started = [anyio.Event(), anyio.Event()]

    async def hang(_):
        next(event for event in started if not event.is_set()).set()
        await anyio.sleep_forever()

    async with Worker([SequentialFlow([shout, hang], name="flow")], **site):
        await fleet.start("flow", "a", run_id="job")
        await started[0].wait()
        await fleet.cancel("job")
        with pytest.raises(TemporalError, match=r"is cancelled.*fleet.resume"):
            await fleet.result("job")
        await fleet.resume("job")
        await started[1].wait()
        await fleet.abort("job")
        result = await fleet.result("job")
    assert (result.output, result.stopped) == ("A", StoppedByAbort())
    with pytest.raises(RunAbortedError):
        await fleet.start("flow", "a", run_id="job")


async def test_a_queued_run_is_aborted_without_any_worker(fleet):
    await fleet.abort(await fleet.start("shout", "a", run_id="job"))
    assert (await fleet.result("job")).stopped == StoppedByAbort()


async def test_a_worker_keeps_to_its_concurrency(site, fleet):
    running, counts, full = set(), [], anyio.Event()

    async def busy(number):
        running.add(number)
        counts.append(len(running))
        if len(running) == 3:
            full.set()
        await full.wait()
        await anyio.sleep(0.3)  # room for a fourth to start, if it were allowed to
        running.remove(number)

    async with Worker([busy], **site, concurrency=3):
        await together(*(outcome(fleet, "busy", number) for number in range(9)))
    assert (len(counts), max(counts)) == (9, 3)


async def test_a_step_that_blocks_the_loop_does_not_look_dead(site):
    calls, fleet = [], Fleet(**site, takeover=5, attempts=1)

    async def block(message):
        calls.append(message)
        time.sleep(7)

    async with Worker([block], **site):
        await outcome(fleet, "block", 1)
    assert calls == [1]


@pytest.mark.parametrize("ending", ["finishes", "second stop", "cancelled"])
async def test_stopping_gives_runs_their_grace_unless_hurried(site, fleet, store, ending):
    started, go = anyio.Event(), anyio.Event()

    async def slow(_):
        started.set()
        await go.wait()

    worker = Worker([slow], **site, grace=3600)
    async with anyio.create_task_group() as group:
        group.start_soon(worker.run)
        await fleet.start("slow", None, run_id="job")
        await started.wait()
        worker.stop()
        await anyio.sleep(0.3)  # room for the run to be cut short, if it were going to be
        {"finishes": go.set, "second stop": worker.stop, "cancelled": group.cancel_scope.cancel}[
            ending
        ]()
    assert ((await store.run("job")).status == "finished") is (ending == "finishes")
    go.set()
    async with Worker([slow], **site):
        assert (await fleet.result("job")).completed


async def test_a_worker_waits_for_an_owner_outside_the_fleet(site, fleet, store):
    await fleet.start("shout", "a", run_id="job")
    lease = await store.claim("job")
    async with Worker([shout], **site):
        with anyio.move_on_after(1.5):
            await fleet.result("job")
        await store.release(lease, "pending")  # refused, had the worker taken the run
        assert (await fleet.result("job")).output == "A"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_when_temporal_goes_away_the_caller_is_told_and_the_run_goes_on(site, anyio_backend):
    started, go, finished = anyio.Event(), anyio.Event(), anyio.Event()

    async def slow(text):
        started.set()
        await go.wait()
        finished.set()
        return text

    with Temporal() as server:
        site["temporal"] = server.address
        fleet = Fleet(**site)
        async with Worker([slow], **site):
            await fleet.start("slow", "kept", run_id="job")
            await started.wait()
            server.stop(signal.SIGKILL)
            with pytest.raises(TemporalError, match="'job' may still be going on"):
                await fleet.result("job")
            go.set()
            await finished.wait()
        assert (await fleet.result("job")).output == "kept"


async def test_a_message_steers_a_run_on_a_worker(site, fleet):
    async def write(feedback):
        await anyio.sleep(0.01)
        return feedback

    endless = CycleFlow([write], observer=str, break_signals="enough", cycles=1000, name="endless")
    async with Worker([endless], **site):
        await fleet.start("endless", "Go", run_id="job")
        await fleet.send("job", "That is enough")
        result = await fleet.result("job")
    assert (result.output, result.unread) == ("Go\n\nThat is enough", [])
