"""Reading a thread runs nothing, and tells the truth. Redoing a turn takes a sign."""

import asyncio
import base64
import json

import pytest

from loopwright import Budget, CycleFlow, Guard, LLMAgent, SequentialFlow, ask, ask_first, tool
from loopwright.serve import exchange, sse
from loopwright.testing import ScriptedModel, tool_call
from tests.serve.test_threads import parrot, statuses, until_stopped
from tests.support.serving import Chat, cancelled, resolved, serving, user_says

pytestmark = pytest.mark.anyio
REGENERATE = {"forwardedProps": {"regenerate": True}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Till:
    """An agent that pays for each message that begins with "Pay", once its gate is open."""

    def __init__(self):
        self.paid, self.gate = [], asyncio.Event()
        self.gate.set()

        @tool(at_most_once=True)
        async def pay() -> str:
            self.paid.append(1)
            await self.gate.wait()
            return "paid"

        def script(request):
            return tool_call("pay") if request.messages[-1].text.startswith("Pay") else "Done."

        self.model = ScriptedModel(script)
        self.flow = LLMAgent(name="till", model=self.model, tools=[pay])


async def test_a_second_device_that_refreshes_pays_nothing(app):
    till = Till()
    till.gate.clear()
    async with serving(app(till.flow)) as url:
        laptop = Chat(url)
        async with (
            Chat(url).saying("Pay", until="TOOL_CALL_END"),
            laptop.sending(laptop.body(), until="RUN_STARTED") as lines,
        ):
            while "MESSAGES_SNAPSHOT" not in (line := await anext(lines)):
                pass
            till.gate.set()
            rest = "".join([each async for each in lines])
        assert '"TOOL_CALL_RESULT"' in rest and '"type":"success"' in rest
        held = json.loads(line.removeprefix("data: "))["messages"]
        for _ in range(2):
            await laptop.send(messages=held)
    assert (till.paid, laptop.said) == ([1], ["Pay", "paid", "Done."])


async def test_a_message_that_a_guard_rewrote_is_not_taken_for_an_edit(app, store):
    flow = Guard(LLMAgent(model=ScriptedModel([ValueError()])), input=str.upper)
    chat = Chat(app(flow))
    await chat.send(original := user_says("card"))
    assert chat.said == ["CARD"]
    for messages in (chat.messages, [original]):
        assert (await chat.send(messages=messages)).code == "failed"
    assert await statuses(store) == ["failed"]


async def test_a_device_that_missed_an_edit_does_not_undo_it(app):
    chat = Chat(app(parrot()))
    await chat.send(original := user_says("tow"))
    await chat.send(messages=[original | {"content": "two"}])
    await chat.send(messages=[original])
    assert chat.said == ["two", "two"]


@pytest.mark.parametrize("how", ["flag", "edit"])
async def test_a_turn_with_a_tool_is_redone_only_on_request_and_stays(app, how):
    till = Till()
    chat = Chat(app(till.flow))
    await chat.say("Pay")
    first = chat.messages[0]
    assert ((await chat.send(messages=[first])).code, till.paid) == ("has_effects", [1])
    text = "Pay" if how == "flag" else "Pay more"
    body = chat.body(messages=[first | {"content": text}], **(REGENERATE if how == "flag" else {}))
    for _ in range(2):  # the second is the network's retry
        await chat.post(json=body)
    assert (till.paid, chat.said) == ([1, 1], ["Pay", "paid", "Done.", text, "paid", "Done."])
    assert [each.text for each in till.model.requests[-1].messages].count("paid") == 2
    assert len({each["id"] for each in chat.messages}) == len(chat.messages)


@pytest.mark.parametrize("way_out", ["cancel", "answer and write"])
async def test_a_paused_run_that_no_longer_fits_can_be_read_and_ended(app, way_out):
    async def confirm(text):
        return await ask("Which?", list[int], data={"hint": 1})

    chat = Chat(app(SequentialFlow([confirm], name="desk")))
    [interrupt] = (await chat.say("one")).interrupts
    chat.target = app(SequentialFlow([str.upper, str.strip], name="desk"))
    assert (await chat.look()).interrupts == [interrupt]
    if way_out == "cancel":
        assert (await chat.resume(cancelled(interrupt))).outcome == "cancelled"
    else:
        assert (await chat.resume(resolved(interrupt, [1]))).code == "outdated"
    assert (await chat.say("two")).text == "TWO"


async def hang(text):
    await asyncio.Event().wait()


async def test_a_reader_is_told_how_the_last_turn_ended(app, store, monkeypatch):
    monkeypatch.setattr(exchange, "QUIET", 0.02)
    async with serving(app(SequentialFlow([hang]))) as url:
        async with Chat(url).saying("Go", until="STEP_STARTED"):
            pass
        await until_stopped(store)
        assert (await Chat(url).look()).outcome == "cancelled"
        [run] = await store.runs()
        await store.release(await store.claim(run.run_id), "cancelled", due=run.created)
        assert (await Chat(url).look()).code == "interrupted"  # and no supervisor comes
        await store.abort(run.run_id)
        assert (await Chat(url).look()).outcome == "cancelled"


async def test_an_approved_call_that_was_stopped_is_not_repeated_by_a_second_click(app, store):
    began = []

    async def pay() -> str:
        began.append(1)
        return await hang("")

    flow = LLMAgent(
        model=ScriptedModel([tool_call("pay")]), tools=[pay], permissions=ask_first("pay")
    )
    async with serving(app(flow)) as url:
        chat = Chat(url)
        answer = resolved((await chat.say("Pay")).interrupts[0], True)
        async with chat.sending(chat.body(resume=[answer]), until="RUN_STARTED"):
            while not began:
                await asyncio.sleep(0.01)
        await until_stopped(store)
        reply = await chat.resume(answer)
    assert (reply.code, reply.outcome, began) == ("outcome_unknown", "cancelled", [1])


async def test_a_spent_budget_is_named(app):
    options = {"options": lambda user: {"budget": Budget(requests=1)}}
    chat = Chat(app(Till().flow, **options))
    assert [(await chat.say("Pay")).code, (await chat.look()).code] == ["budget_exceeded"] * 2
    reply = await Chat(app(CycleFlow([parrot()], cycles=3), **options)).say("Go")
    assert (reply.outcome, reply.last["result"]["stopped"]) == ("cancelled", "StoppedByBudget")


async def test_racing_messages_of_equal_text_are_each_a_turn_or_refused(app):
    target = app(str.upper)
    replies = await asyncio.gather(*(Chat(target).say("yes") for _ in range(4)))
    await (chat := Chat(target)).look()
    assert {reply.code for reply in replies} <= {None, "busy"}
    assert chat.said == ["yes", "YES"] * sum(reply.code is None for reply in replies)


async def test_a_client_that_never_reads_holds_nothing(app, store, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE", 0.5)
    monkeypatch.setattr(sse, "PATIENCE", 1)
    chat = Chat(app(LLMAgent(model=ScriptedModel(["word " * 500, "Next."]))))
    waiting = [{"type": "http.request", "body": json.dumps(chat.body(user_says("Go"))).encode()}]

    async def receive():
        return waiting.pop() if waiting else await hang("")

    headers = [(b"x-user", b"ada"), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": "/", "headers": headers}
    async with asyncio.timeout(30):
        await chat.target(scope, receive, hang)
    assert await statuses(store) == ["finished"]
    assert (await chat.say("More")).text == "Next."


def attached(kind, data, mime, **more):
    source = {"type": "data", "value": base64.b64encode(data).decode(), "mimeType": mime}
    return {"type": kind, "source": source, **more}


async def test_the_history_that_a_client_sends_back_does_not_count_against_it(app):
    chat = Chat(app(lambda message: "Seen.", max_body=10_000))
    for _ in range(5):
        assert (await chat.say([attached("image", b"\x89PNG" * 1000, "image/png")])).text == "Seen."
    huge = [attached("image", b"\x89PNG" * 3000, "image/png")]
    assert (await chat.say(huge)).status == 413
    assert (await chat.send(messages=[user_says(huge)])).status == 413


async def test_a_document_keeps_its_name_and_what_cannot_be_read_is_skipped(app):
    document = attached("document", b"a,b", "text/csv", metadata={"filename": "sales.csv"})
    link = {"type": "image", "source": {"type": "url", "value": "http://127.0.0.1/a.png"}}
    unreadable = [link, attached("image", b"?", "image/png"), attached("audio", b"?", "audio/wav")]
    chat = Chat(app(lambda message: [len(message.images), *(f.name for f in message.files)]))
    assert (await chat.say([document, *unreadable])).last["result"]["output"] == [0, "sales.csv"]
    note, kept = chat.messages[0]["content"]
    assert (kept, note["text"].count("could not be read")) == (document, 3)


async def test_a_picture_keeps_its_name(app):
    pictures = [
        attached("image", b"\x89PNG" + name.encode(), "image/png", metadata={"filename": name})
        for name in ("before.png", "after.png")
    ]
    await Chat(app(str)).say(pictures)
    await (reloaded := Chat(app(str))).look()
    assert reloaded.messages[0]["content"][1:] == pictures


async def test_an_operators_fork_is_no_part_of_the_thread(app, store):
    flow = SequentialFlow([str.strip, parrot()], name="desk")
    chat = Chat(app(flow))
    await chat.say("One")
    await flow.fork("desk/ada/t/1", store=store, before="parrot", context="ada")
    await chat.look()
    assert chat.said == ["One", "One"]
    assert (await chat.say("Two")).text == "One+Two"


async def test_a_new_turn_does_not_show_the_words_of_a_deleted_one(app, store):
    chat = Chat(app(parrot()))
    await chat.say("Old")
    await store.delete("parrot/ada/t/1")
    await chat.say("New")
    assert chat.said == ["New", "Old+New"]


@pytest.mark.parametrize("again", ["the answer", "the message", "a wait"])
async def test_a_repeated_request_does_not_run_a_failed_step_again(app, again):
    paid = []

    async def pay(message):
        paid.append(await ask("Pay?", bool))
        raise TimeoutError("The bank paid, but did not say so.")

    chat = Chat(app(pay))
    first = chat.body(user_says("Pay"))
    [interrupt] = (await chat.post(json=first)).interrupts
    assert (await chat.resume(resolved(interrupt, True))).code == "failed"
    bodies = {
        "the answer": chat.body(resume=[resolved(interrupt, True)]),
        "the message": first,
        "a wait": chat.body(resume=[resolved({"id": "waiting"}, None)]),
    }
    assert ((await chat.post(json=bodies[again])).code, paid) == ("failed", [True])
