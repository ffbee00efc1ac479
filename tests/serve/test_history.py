"""A thread's history: what is imported into it, and what reading it costs, on both databases."""

import asyncio

import pytest

from loopwright import Guard, HandoffFlow, LLMAgent, Message, Retry, SequentialFlow, ask_first
from loopwright.serve import agui_app, history, mcp_server
from loopwright.stores import open_store
from loopwright.testing import ScriptedModel, tool_call
from tests.support.services import empty_database
from tests.support.serving import Chat, identify, resolved, user_says

pytestmark = pytest.mark.anyio
EARLIER = [Message.user("old"), Message("assistant", "Noted.")]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.services)])
def location(request, tmp_path):
    return str(tmp_path / "runs.db") if request.param == "sqlite" else empty_database()


@pytest.fixture
def store(location):
    with open_store(location) as opened:
        yield opened


@pytest.fixture
def elsewhere(location):
    """Serves a flow as another process would: on a store and an application of its own."""
    with open_store(location) as opened:
        yield lambda flow: agui_app(flow, store=opened, identify=identify, may_answer=bool)


def parrot(name="parrot"):
    model = ScriptedModel(lambda r: "+".join(m.text for m in r.messages if m.role == "user"))
    return LLMAgent(name=name, model=model)


@pytest.mark.parametrize(
    "build",
    [
        parrot,
        lambda: Guard(Retry(parrot()), input=[str.strip]),
        lambda: HandoffFlow([parrot("first"), parrot("second")], name="parrot"),
    ],
)
async def test_imported_messages_show_in_their_place(app, store, build):
    memory, chat = store.memory("parrot/ada/t"), Chat(app(build()))
    await memory.extend("parrot", EARLIER)
    await chat.look()
    assert chat.said == ["old", "Noted."]
    await chat.say("one")
    await memory.extend("parrot", [Message("assistant", "Still there?")])
    await chat.say("two")
    assert chat.said == ["old", "Noted.", "one", "old+one", "Still there?", "two", "old+one+two"]


async def test_an_imported_message_is_not_taken_for_a_new_one(app, store):
    await store.memory("parrot/ada/t").extend("parrot", EARLIER[:1])
    await (chat := Chat(app(parrot()))).look()
    assert ((await chat.send()).outcome, await store.runs()) == ("success", [])
    assert (await chat.send(messages=[chat.messages[0] | {"content": "new"}])).code == "not_last"
    assert (await chat.say("one")).text == "old+one"


async def test_inner_agents_imports_and_the_applications_own_calls_stay_hidden(app, store):
    flow = SequentialFlow([parrot("inner"), parrot()], name="line")
    await store.memory("line/ada/t").extend("inner", EARLIER)
    await store.memory("line/ada/t").extend("parrot", EARLIER)
    await parrot().call("A prompt", memory=store.memory("parrot/ada/t"))
    for each in (flow, parrot()):
        await (chat := Chat(app(each))).look()
        assert chat.said == []


async def test_a_reply_reads_no_earlier_run_again(app, store, monkeypatch):
    chat, read, find = Chat(app(Retry(parrot()))), set(), store.find
    for text in "abc":
        await chat.say(text)
    monkeypatch.setattr(store, "find", lambda run_id, key: read.add(run_id) or find(run_id, key))
    await chat.say("d")
    assert (read, len(chat.said)) == ({"parrot/ada/t/4"}, 8)
    monkeypatch.setattr(history, "_MOST_KEPT", 0)
    for _ in range(2):  # the first look drops what is kept
        await chat.look()
    assert (len(read), len(chat.said)) == (4, 8)


async def test_a_reply_lists_the_earlier_runs_once_and_survives_their_deletion(
    app, store, monkeypatch
):
    async def echo(text):
        if text == "e":
            await store.delete("echo/ada/t/1")
        return text

    async def listing(**filters):
        found = await runs(**filters)
        listed.extend(run.run_id for run in found)
        return found

    monkeypatch.setattr(history, "_MOST_KEPT", 0)
    chat, listed, runs = Chat(app(echo)), [], store.runs
    for text in "abcd":
        await chat.say(text)
    monkeypatch.setattr(store, "runs", listing)
    await chat.say("e")
    assert (listed.count("echo/ada/t/2"), "".join(chat.said)) == (1, "bbccddee")


async def test_what_another_process_changes_shows_at_once(app, elsewhere, store):
    here, there = Chat(app(parrot())), Chat(elsewhere(parrot()))
    await here.say("one")
    await here.say("tow")
    await there.send(messages=[here.messages[2] | {"content": "two"}])
    await here.look()
    assert here.said == ["one", "one", "two", "one+two"]
    await store.erase("parrot/ada/t")
    await there.send(messages=[user_says("new")])
    await here.look()
    assert here.said == ["new", "new"]


async def test_a_pause_is_answered_by_another_process_and_only_by_its_user(app, elsewhere):
    def refund(amount: int) -> str:
        return f"paid {amount}"

    def script(request):
        last = request.messages[-1]
        return "Done." if last.role == "tool" else tool_call("refund", amount=40)

    rules = [ask_first("refund", editable=True)]
    flow = LLMAgent(name="clerk", model=ScriptedModel(script), tools=[refund], permissions=rules)
    [interrupt] = (await Chat(app(flow)).say("Refund")).interrupts
    edit = resolved(interrupt, {"args": {"amount": 30}})
    assert (await Chat(elsewhere(flow), user="eve").resume(edit)).code == "unknown_interrupt"
    assert (await (chat := Chat(elsewhere(flow))).resume(edit)).text == "Done."
    assert "paid 30" in chat.said[1]


async def test_a_thread_is_busy_in_every_process(app, elsewhere):
    began, go = asyncio.Event(), asyncio.Event()

    async def slow(text):
        began.set()
        await go.wait()
        return text

    first = asyncio.create_task(Chat(app(slow)).say("one"))
    await began.wait()
    refused = await Chat(elsewhere(slow)).say("two")
    go.set()
    assert (refused.code, (await first).text) == ("busy", "one")


async def test_ids_and_texts_may_hold_any_character(app):
    odd = "a\0'/%é\U0001f600"
    chat = Chat(app(parrot()), thread=odd)
    assert (await chat.send(user_says(odd, id=odd), runId=odd)).text == odd
    assert (await chat.say("two")).text == f"{odd}+two"


async def test_an_mcp_call_is_a_stored_run(store):
    from mcp import Client

    async with Client(mcp_server(parrot(), store=store)) as client:
        result = await client.call_tool("parrot", {"message": "one"})
    assert result.content[0].text == "one"
    assert [run.status for run in await store.runs(tags={"user": "local"})] == ["finished"]


@pytest.mark.parametrize(
    ("step", "said", "shown"),
    [
        (str.strip, "my 4111 ", "my [card]"),
        (lambda text: f"Answer this: {text}", "my 4111", "(A guardrail withheld this message.)"),
        (lambda name: f"{name} has 4111", "Ann", "Ann"),
    ],
    ids=["reshaped", "in a prompt", "from elsewhere"],
)
async def test_a_message_is_shown_without_what_a_later_guard_took_out(app, step, said, shown):
    agent = LLMAgent(model=ScriptedModel(["Noted."]))
    chat = Chat(app(step >> Guard(agent, input=lambda text: text.replace("4111", "[card]"))))
    await chat.say(said)
    assert chat.said == [shown, "Noted."]


async def test_a_run_that_ended_before_its_first_write_is_not_blamed_on_a_guard(
    app, store, monkeypatch
):
    async def lose(lease, entries):
        return False

    with monkeypatch.context() as patch:
        patch.setattr(store, "append", lose)
        await Chat(app(Retry(fail))).say("one")
    chat = Chat(app(Retry(fail)))
    await chat.look()
    assert [message["role"] for message in chat.messages] == ["user"]
    assert "guardrail" not in str(chat.messages)


def fail(message):
    raise ValueError("No.")
