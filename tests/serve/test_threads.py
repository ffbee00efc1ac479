"""Threads, pauses and bad requests, against a server on loopback."""

import asyncio
import json
import subprocess
import sys
from dataclasses import dataclass

import pytest
from starlette.exceptions import HTTPException

from loopwright import BroadcastFlow, CycleFlow, LLMAgent, SequentialFlow, ask, ask_first
from loopwright.serve import agui_app, sse
from loopwright.stores import SQLiteStore, read_run
from loopwright.testing import ScriptedModel, tool_call
from tests.support.fork_server import PYTHON
from tests.support.provider import Provider, Say
from tests.support.serving import Chat, cancelled, identify, resolved, serving, user_says

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"  # uvicorn runs on nothing else


def parrot():
    """An agent that repeats all that it remembers the user to have said."""
    model = ScriptedModel(lambda r: "+".join(m.text for m in r.messages if m.role == "user"))
    return LLMAgent(name="parrot", model=model)


def clerk(paid):
    def refund(amount: int) -> str:
        paid.append(amount)
        return f"paid {amount}"

    def script(request):
        last = request.messages[-1]
        return tool_call("refund", amount=40) if last.text == "Refund" else f"Said: {last.text}"

    permissions = [ask_first("refund", editable=True)]
    return LLMAgent(
        name="clerk", model=ScriptedModel(script), tools=[refund], permissions=permissions
    )


async def statuses(store):
    return [run.status for run in await store.runs()]


async def until_stopped(store):
    async with asyncio.timeout(30):
        while "running" in await statuses(store):
            await asyncio.sleep(0.01)


async def test_history_comes_from_the_store_and_not_from_the_client(app):
    async with serving(app(parrot())) as url:
        chat = Chat(url)
        await chat.say("one")
        chat.messages[0]["content"] = "forged"
        chat.messages += [user_says("forged"), {"id": "s", "role": "system", "content": "forged"}]
        assert (await chat.say("two")).text == "one+two"
        await (back := Chat(url)).look()
    assert chat.said == back.said == ["one", "one", "two", "one+two"]


async def test_only_the_last_message_can_be_edited_or_regenerated(app):
    async with serving(app(parrot())) as url:
        chat = Chat(url)
        await chat.say("one")
        await chat.say("tow")
        first, reply, second, _ = chat.messages
        for text in ("two", "two"):
            edited = await chat.send(messages=[first, reply, second | {"content": text}])
            assert (edited.text, chat.said) == ("one+two", ["one", "one", "two", "one+two"])
        refused = await chat.send(messages=[first | {"content": "forged"}])
        assert refused.code == "not_last"
        assert (await chat.say("three")).text == "one+two+three"


async def test_a_request_that_is_sent_twice_runs_once(app):
    seen = []
    async with serving(app(lambda text: seen.append(text) or "Done")) as url:
        chat = Chat(url)
        body = chat.body(user_says("Pay"))
        assert [(await chat.post(json=body)).text for _ in range(2)] == ["Done", "Done"]
    assert (seen, chat.said) == (["Pay"], ["Pay", "Done"])


async def test_a_client_that_leaves_cancels_its_run_and_finds_the_work_so_far(app, store):
    def look_up() -> str:
        return "found"

    script = [Say(calls=[("look_up", {})]), Say("one two three", after=2), "Welcome back."]
    with Provider(script) as provider:
        async with serving(app(LLMAgent(model=provider.model(), tools=[look_up]))) as url:
            chat = Chat(url)
            async with chat.saying("Find it", until="two"):
                pass
            await provider.until(lambda: provider.hung_up == 1)
            await until_stopped(store)
            assert await statuses(store) == ["cancelled"]
            await chat.look()
            assert chat.said == ["Find it", "found"]
            assert (await chat.say("Well?")).text == "Welcome back."
    assert "found" in json.dumps(provider.requests[-1])


async def test_a_client_may_leave_at_any_moment(app):
    async def ignore(message):
        pass

    for moment in range(10):
        chat = Chat(app(parrot()), thread=str(moment))
        await chat.say("one")
        leaving = chat.messages[:1] if moment % 2 else [user_says("two")]
        body = json.dumps(chat.body(messages=leaving)).encode()
        waiting = [{"type": "http.request", "body": body}]

        async def receive(waiting=waiting, delay=moment**2 / 2000):
            return (
                waiting.pop()
                if waiting
                else await asyncio.sleep(delay, {"type": "http.disconnect"})
            )

        headers = [(b"x-user", b"ada"), (b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": "/", "headers": headers}
        await chat.target(scope, receive, ignore)
        reply = await chat.send(messages=[user_says("three")])
        assert (reply.outcome, reply.text[-5:]) == ("success", "three"), moment


async def test_a_client_may_hang_up_and_send_again_at_once(app):
    async def answer(text):
        return text if text == "two" else await asyncio.Event().wait()

    async with serving(app(SequentialFlow([answer]))) as url:
        chat = Chat(url)
        async with chat.saying("one", until="STEP_STARTED"):
            pass
        assert (await chat.say("two")).text == "two"


async def test_a_run_that_the_application_aborts_shows_no_inner_output(app, store):
    async def wait(_):
        await asyncio.Event().wait()

    async with (
        serving(app(SequentialFlow([lambda _: "SECRET", wait]))) as url,
        Chat(url).saying("Go", until="/wait") as lines,
    ):
        await store.abort((await store.runs())[0].run_id)
        rest = "".join([line async for line in lines])
    assert '"outcome":{"type":"cancelled"}' in rest and "SECRET" not in rest


async def test_a_cycle_that_is_left_keeps_its_draft(app, store, monkeypatch):
    async def write(text):
        return "Draft" if text == "Go" else await asyncio.Event().wait()

    monkeypatch.setattr(sse, "KEEP_ALIVE", 0.05)
    async with serving(app(CycleFlow([write], cycles=2))) as url:
        chat = Chat(url)
        async with chat.saying("Go", until="Draft") as lines:
            while await anext(lines) != ": keep-alive":
                pass
        await until_stopped(store)
        await chat.look()
    assert chat.said == ["Go", "Draft"]


async def test_a_busy_thread_refuses_in_every_process_and_takes_the_message_later(app, store):
    go = asyncio.Event()

    async def slow(text):
        await go.wait()
        return text.upper()

    flow = SequentialFlow([slow])
    with SQLiteStore(store.path) as other:
        twin = agui_app(flow, store=other, identify=identify)
        async with serving(app(flow)) as url, serving(twin) as second:
            async with Chat(url).saying("one", until="STEP_STARTED") as lines:
                for chat in (Chat(url), Chat(second)):
                    refused = await chat.say("two")
                    assert (refused.status, refused.code) == (409, "busy")
                go.set()
                assert [line async for line in lines if "RUN_FINISHED" in line]
            await chat.look()
            await chat.send(user_says("two"), user_says("three"))
    assert chat.said == ["one", "ONE", "two\n\nthree", "TWO\n\nTHREE"]


async def test_racing_messages_are_each_answered_or_refused(app, store):
    with SQLiteStore(store.path) as other:
        twin = agui_app(parrot(), store=other, identify=identify)
        async with serving(app(parrot())) as url, serving(twin) as second:
            chats = [Chat(each) for each in (url, second) * 5]
            replies = await asyncio.gather(*(c.say(str(n)) for n, c in enumerate(chats)))
            await chats[0].look()
    assert {reply.code for reply in replies} <= {None, "busy"}
    taken = [str(n) for n, reply in enumerate(replies) if reply.status == 200]
    assert taken and sorted(chats[0].said[::2]) == sorted(chats[0].said[-1].split("+")) == taken


DYING = """
import asyncio, os, sys
from loopwright import as_agent
from loopwright.stores import SQLiteStore
tags = {"thread": "parrot/ada/t", "message": "m"}
flow = as_agent(lambda _: os._exit(0), name="parrot")
flow.call_sync("one", store=SQLiteStore(sys.argv[1]), run_id="parrot/ada/t/1", tags=tags)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, the lease must first run out")
async def test_a_process_that_died_blocks_nobody(app, store):
    subprocess.run([*PYTHON, "-c", DYING, store.path], check=True)
    assert await statuses(store) == ["running"]
    chat = Chat(app(parrot()))
    await chat.say("two")
    assert chat.said == ["one\n\ntwo"] * 2  # the model had not heard the first
    assert await statuses(store) == ["cancelled", "finished"]


async def test_a_pause_is_an_interrupt_that_another_server_takes_the_answer_to(app):
    paid = []
    async with serving(app(clerk(paid))) as url:
        chat = Chat(url)
        [interrupt] = (await chat.say("Refund")).interrupts
    assert (interrupt["reason"], paid) == ("tool_call", [])
    assert interrupt["toolCallId"] == chat.messages[-1]["toolCalls"][0]["id"]
    async with serving(app(clerk(paid))) as chat.target:
        assert (await chat.send(messages=chat.messages[:1])).interrupts == [interrupt]
        answer = resolved(interrupt, {"args": {"amount": 30}})
        reply = await chat.resume(answer)
        assert [each["toolCallId"] for each in reply.of("TOOL_CALL_RESULT")] == ["call_1"]
        assert (reply.of("TOOL_CALL_START"), reply.text[:13]) == ([], "Said: paid 30")
        assert (await chat.resume(answer)).outcome == "success"
        assert (await chat.resume(resolved(interrupt, False))).code == "unknown_interrupt"
    assert paid == [30]


async def test_a_paused_thread_refuses_a_message_until_it_is_settled(app, store):
    paid = []
    async with serving(app(clerk(paid))) as url:
        chat = Chat(url)
        [interrupt] = (await chat.say("Refund")).interrupts
        refused = await chat.say("Hello")
        assert (refused.status, refused.code, refused.interrupts) == (200, "paused", [interrupt])
        assert (await chat.resume(cancelled(interrupt))).text == "Said: Hello"
        [interrupt] = (await chat.say("Refund")).interrupts
        assert (await chat.resume(cancelled(interrupt))).outcome == "cancelled"
    assert (paid, await statuses(store)) == ([], ["aborted", "finished", "aborted"])


@dataclass
class Address:
    street: str
    number: int


async def where(_):
    return (await ask("Where?", Address, data={"hint": 1})).number


async def sure(_):
    return await ask("Sure?", bool)


async def test_a_paused_message_is_edited_by_the_request_that_cancels_its_interrupts(app):
    chat = Chat(app(clerk(paid := [])))
    [interrupt] = (await chat.say("Refund")).interrupts
    edited = [chat.messages[0] | {"content": "Hello"}]
    assert ((await chat.send(messages=edited)).code, paid) == ("paused", [])
    await chat.send(messages=edited, resume=[cancelled(interrupt)])
    assert chat.said == ["Hello", "Said: Hello"]


async def test_bad_answers_are_refused_and_leave_the_run_as_it_was(app, store):
    async with serving(app(BroadcastFlow([where, sure]))) as url:
        chat = Chat(url)
        asked = place, yes = (await chat.say("Go")).interrupts
        assert place["responseSchema"]["required"] == ["street", "number"]
        assert place["metadata"] == {"data": {"hint": 1}}
        good = resolved(place, {"street": "High", "number": 3})
        for entries, code in [
            ([good, resolved(yes, "no")], "invalid_answer"),
            ([resolved(place, {"street": "High"}), resolved(yes, True)], "invalid_answer"),
            ([good, cancelled(yes)], "invalid_answer"),
            ([good, resolved({"id": "other"}, True)], "unknown_interrupt"),
            ([cancelled({"id": "other"})], None),
            ([cancelled({"id": "waiting"})], None),
        ]:
            reply = await chat.resume(*entries)
            assert (reply.status, reply.code) == (200, code)
            assert (await chat.look()).interrupts == asked
        assert (await chat.resume(good, good)).status == 422
        assert (await chat.resume(good)).interrupts == [yes]
        assert (await chat.resume(resolved(yes, False))).last["result"]["output"] == [3, False]


async def test_an_edit_that_does_not_fit_the_tool_leaves_the_question_open(app):
    paid = []
    chat = Chat(app(clerk(paid)))
    [interrupt] = (await chat.say("Refund")).interrupts
    reply = await chat.resume(resolved(interrupt, {"args": {"amount": "lots"}}))
    assert (reply.code, paid) == ("invalid_answer", [])
    assert ((await chat.resume(resolved(interrupt, True))).outcome, paid) == ("success", [40])


async def test_a_question_for_someone_else_is_neither_shown_nor_answered(app, store):
    paid = []
    flow = clerk(paid)
    async with serving(app(flow, may_answer=lambda question: False)) as url:
        chat = Chat(url)
        [waiting] = (await chat.say("Refund")).interrupts
        [run] = await store.runs()
        [question] = (await read_run(run.run_id, store=store, steps=False)).questions
        assert question.id not in json.dumps(waiting) and "40" not in json.dumps(waiting)
        assert (await chat.resume(resolved({"id": question.id}, True))).code == "unknown_interrupt"
        waits = asyncio.create_task(chat.resume(resolved(waiting, True)))
        assert (not (await asyncio.wait([waits], timeout=0.2))[0], paid) == (True, [])
        await flow.resume(run.run_id, store=store, answers={question.id: True})
        assert (await waits).text == "Said: paid 40"
    assert chat.said == ["Refund", "paid 40", "Said: paid 40"]


async def test_what_the_application_sends_to_a_run_is_shown_or_counted(app, store):
    for flow, unread in ((clerk([]), 0), (sure, 1)):
        chat = Chat(app(flow))
        [interrupt] = (await chat.say("Refund")).interrupts
        await store.send((await store.runs())[-1].run_id, "Hurry")
        assert (await chat.resume(resolved(interrupt, True))).last["result"]["unread"] == unread
        assert ("Hurry" in chat.said) == (not unread)


async def test_bad_requests_are_refused_and_change_nothing(app, store):
    async def endless():
        for _ in range(40):
            yield b" " * 1000

    as_json = {"headers": {"content-type": "application/json"}}
    async with serving(app(parrot(), max_body=20_000)) as url:
        chat = Chat(url)
        for request, status in [
            ({"content": b'{"threadId": ', **as_json}, 400),
            ({"content": b"\xff\xfe", **as_json}, 400),
            ({"content": b"[" * 10_000, **as_json}, 400),
            ({"json": []}, 400),
            ({"json": chat.body(user_says(7))}, 400),
            ({"content": json.dumps(chat.body(user_says("A form")))}, 415),
            ({"json": chat.body(user_says("x" * 20_000))}, 413),
            ({"content": endless(), **as_json}, 413),
            ({"json": chat.body(user_says("Hi"), threadId="t" * 201)}, 422),
            ({"json": chat.body(user_says("Hi"), threadId="語" * 200)}, 422),
            ({"json": chat.body(resume=[resolved({"id": "q"}, True)])}, 200),
        ]:
            reply = await chat.post(**request)
            assert (reply.status, bool(reply.last["message"])) == (status, True), request
    assert await store.runs() == []


async def test_identify_refuses(app, store):
    def banned(request):
        raise HTTPException(403, "Banned.")

    assert (await Chat(app(str), user=None).say("Hi")).status == 401
    assert (await Chat(app(str, identify=banned)).say("Hi")).status == 403
    for mistake in (True, object()):
        assert (await Chat(app(str, identify=lambda _, m=mistake: m)).say("Hi")).status == 500
    assert await store.runs() == []


async def test_one_user_cannot_reach_anothers_thread_by_any_id(app, store):
    paid = []
    async with serving(app(clerk(paid))) as url:
        owner = Chat(url, "ada", "x/t")
        await owner.say("PRIVATE")
        [interrupt] = (await owner.say("Refund")).interrupts
        run = (await store.runs())[-1]
        names = ["x/t", "../ada/x/t", run.run_id, run.tags["thread"]]
        others = [*(("bob", name) for name in names), ("ada/x", "t"), ("ada%2Fx", "t")]
        for user, thread in others:
            other = Chat(url, user, thread)
            ids = {"runId": run.run_id, "parentRunId": run.run_id}
            replies = [await other.look()]
            replies.append(await other.send(resume=[resolved(interrupt, True)], **ids))
            assert replies[-1].code == "unknown_interrupt"
            replies.append(await other.send(resume=[cancelled(interrupt)], **ids))
            replies.append(await other.send(forwardedProps={"stop": True}, **ids))
            replies.append(await other.post("/agent/default/connect", json=other.body(**ids)))
            assert (await other.stop()).last == {"stopped": False}
            replies.append(await other.send(user_says("Mine", run.tags["message"]), **ids))
            assert other.said == ["Mine", "Said: Mine"]
            assert not any("PRIVATE" in reply.raw for reply in replies)
        assert (await owner.look()).interrupts == [interrupt]
        assert (owner.said, paid) == (["PRIVATE", "Said: PRIVATE", "Refund"], [])


async def test_erasing_a_user_erases_their_threads(app, store):
    chat = Chat(app(parrot()))
    await chat.say("one")
    await chat.send(messages=chat.messages[:1])
    await store.erase(tags={"user": "ada"})
    await chat.look()
    assert (chat.said, await store.runs()) == ([], [])
