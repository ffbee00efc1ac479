import pytest

from loopwright import (
    ConfigError,
    Deny,
    HandoffFlow,
    LLMAgent,
    Memory,
    Paused,
    Retry,
    StoppedByLimit,
    StoppedByPermission,
    ask_first,
    current_call,
    draw,
    partial_result,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.support.conversations import assert_valid, read_page, reader, results, scripted, texts
from tests.support.provider import Provider, Say

pytestmark = pytest.mark.anyio

TO_BILLING, TO_TECH = tool_call("transfer_to_billing"), tool_call("transfer_to_tech")


def always(name, reply, **options):
    return LLMAgent(name=name, model=ScriptedModel(lambda _: reply), **options)


@pytest.fixture
async def store(empty_store_file):
    async with SQLiteStore(empty_store_file) as opened:
        yield opened


async def test_the_specialist_runs_as_itself_on_the_one_conversation():
    seen = []

    def refund():
        seen.append(current_call().path)

    model = ScriptedModel([tool_call("refund"), tool_call("wipe"), "Refunded."])
    billing = LLMAgent(
        name="billing",
        model=model,
        system_prompt="Bills.",
        tools=[refund, lambda: None],
        permissions=[lambda call: seen.append(call.name)],
    )
    desk = HandoffFlow([scripted(TO_BILLING, name="triage"), billing], name="desk")
    billing.hook(before_call=seen.append, alter_message_after_call=str.upper)
    result = await desk.call("Pay me.")
    assert (result.output, result.completed, result.usage.requests) == ("REFUNDED.", True, 4)
    assert seen == ["Pay me.", "refund", "desk/billing/turn 1/refund"]
    first = model.requests[0]
    assert (first.system, first.tools[-1].name) == ("Bills.", "transfer_to_triage")
    assert texts(first.messages) == ["Pay me.", "", "The conversation is now with billing."]
    assert_valid(result.state.messages)


async def test_the_agents_themselves_are_unchanged():
    model, memory = ScriptedModel(["Hello."]), Memory()
    triage = LLMAgent(name="triage", model=model)
    HandoffFlow([triage, always("billing", "Paid.")])
    await triage.call("Hi.", memory=memory)
    assert (model.requests[0].tools, list(memory)) == ((), ["triage"])


async def test_whoever_has_the_conversation_keeps_it_until_a_rewind(store):
    def build():
        return HandoffFlow([always("triage", TO_BILLING), always("billing", "Paid.")], name="desk")

    async def speakers(memory, message="Hi."):
        return [step.name for step in (await build().call(message, memory=memory)).steps]

    memory = store.memory("ada")
    assert await speakers(memory) == ["triage", "billing"]
    assert await speakers(memory, "The conversation is now with triage.") == ["billing"]
    assert await speakers(Memory.from_json(memory.to_json())) == ["billing"]
    assert await speakers(store.memory("bob")) == ["triage", "billing"]
    await memory.rewind((await memory.transcript())[1].id)
    assert await speakers(memory) == ["triage", "billing"]


@pytest.mark.parametrize("stored", [False, True])
async def test_a_summary_does_not_forget_who_has_it(store, stored):
    def read(request):
        if request.messages[-1].text.startswith("The conversation"):
            return tool_call("read_page", n=0)
        return pages.complete(request)

    pages, memory = reader(8), store.memory("ada") if stored else Memory()
    billing = LLMAgent(
        name="billing", model=ScriptedModel(read, context_window=600), tools=[read_page]
    )
    desk = HandoffFlow([scripted(TO_BILLING, name="triage"), billing], name="desk")
    for _ in range(2):
        assert (await desk.call("Read.", memory=memory)).output == "Done."
        assert "transfer_to" not in repr(memory["desk"])
        assert_valid(memory["desk"])


async def test_agents_that_hand_off_for_ever_stop_at_the_limit():
    desk = HandoffFlow([always("tech", TO_BILLING), always("billing", TO_TECH)], limit=3, name="d")
    result = await desk.call("Hi.", memory=(memory := Memory()))
    assert (result.output, result.completed, result.stopped) == (None, False, StoppedByLimit(3))
    assert result.usage.requests == 4
    assert_valid(memory["d"])


async def test_beside_other_calls_they_all_run_and_the_first_handoff_counts():
    calls = [tool_call("read_page", n=1), tool_call("transfer_to_tech", why="x"), TO_BILLING]
    triage = scripted(calls, name="triage", tools=[read_page])
    result = await HandoffFlow([triage, always("billing", "B"), always("tech", "T")]).call("Hi.")
    assert result.output == "T"
    assert [each.is_error for each in results(result)] == [False, False, True]
    assert_valid(result.state.messages)


async def test_a_permissions_stop_in_the_same_turn_comes_first():
    def halt(call):
        return Deny("No.", stop=True) if call.name == "read_page" else None

    calls = [TO_TECH, tool_call("read_page", n=1)]
    triage = scripted(calls, name="triage", tools=[read_page], permissions=[halt])
    result = await HandoffFlow([triage, always("tech", "T")]).call("Hi.")
    assert isinstance(result.stopped, StoppedByPermission) and result.usage.requests == 1


async def test_handoffs_says_who_may_pass_to_whom():
    triage = scripted(TO_TECH, TO_BILLING, name="triage")
    billing = LLMAgent(name="billing", model=(model := ScriptedModel(["Paid."])))
    desk = HandoffFlow([triage, billing, always("tech", "T")], handoffs={triage: ["billing"]})
    result = await desk.call("Hi.")
    assert "There is no tool 'transfer_to_tech'" in results(result)[0].text
    assert (result.output, model.requests[0].tools) == ("Paid.", ())
    assert draw(desk).count('|"handoff"|') == 1


async def test_a_handoff_can_need_approval_and_a_resume_repeats_no_request(store):
    triage = scripted(TO_BILLING, name="triage", permissions=[ask_first("transfer_*")])
    desk, memory = HandoffFlow([triage, scripted("Paid.", name="billing")]), store.memory("ada")
    with pytest.raises(Paused) as paused:
        await desk.call("Hi.", store=store, run_id="r", memory=memory)
    for _ in ("the resume", "its replay"):
        result = await desk.resume("r", store=store, answers={paused.value.questions[0].id: True})
        said = [entry.message for entry in await memory.transcript()]
        assert (result.output, result.usage.requests) == ("Paid.", 2)
        assert said == list(result.state.messages) and len(said) == 4


async def test_after_a_failure_the_handoff_stands_and_is_no_output():
    desk = HandoffFlow([scripted(TO_TECH, name="triage"), scripted(KeyError(), "T", name="tech")])
    with pytest.raises(KeyError) as caught:
        await desk.call("Hi.", memory=(memory := Memory()))
    assert partial_result(caught.value).output is None
    assert (await desk.call("Hello?", memory=memory)).output == "T"


async def test_a_message_that_a_hook_alters_is_added_once():
    triage = scripted(TO_BILLING, name="triage").hook(alter_message_before_call=str.upper)
    billing = scripted(TO_TECH, name="billing")
    tech = always("tech", "T").hook(alter_message_before_call=lambda text: f"{text} (urgent)")
    result = await HandoffFlow([triage, billing, tech]).call("hi")
    assert [m.text for m in result.state.messages if m.role == "user"] == ["HI", "HI (urgent)"]


async def test_a_message_that_is_sent_during_a_handoff_reaches_the_specialist():
    billing = LLMAgent(name="billing", model=ScriptedModel(lambda asked: asked.messages[-1].text))
    triage = scripted(TO_BILLING, name="triage").hook(after_call=lambda _: run.send("Order A7."))
    async with HandoffFlow([triage, billing]).start("Hi.") as run:
        result = await run.result()
    assert (result.output, list(result.unread)) == ("Order A7.", [])


@pytest.mark.parametrize("adapter", ["openai", "anthropic"])
async def test_a_provider_accepts_the_conversation(adapter):
    with Provider([Say(calls=[("transfer_to_billing", {})]), "Paid.", "Welcome."]) as fake:
        agents = [LLMAgent(name=name, model=fake.model(adapter)) for name in ("triage", "billing")]
        desk, memory = HandoffFlow(agents, handoffs={"triage": "billing"}), Memory()
        assert [(await desk.call(text, memory=memory)).output for text in "ab"] == [
            "Paid.",
            "Welcome.",
        ]
    assert fake.rejected == []


@pytest.mark.parametrize(
    ("others", "options", "why"),
    [
        ([Retry(always("b", ""))], {}, "takes LLMAgents"),
        ([scripted()], {}, "own name="),
        ([always("a", "")], {}, "own name="),
        ([always("b", "", memory=Memory())], {}, "cannot have memory="),
        ([always("é", ""), always("è", "")], {}, "same handoff tool"),
        ([always("billing", "")], {"handoffs": {"a": ["biling"]}}, "Did you mean 'billing'"),
        ([always("b", "")], {"handoffs": ["b"]}, "must be a dict"),
        ([always("b", "")], {"limit": 0}, "limit"),
    ],
)
def test_mistakes_are_named(others, options, why):
    with pytest.raises(ConfigError, match=why):
        HandoffFlow([always("a", ""), *others], **options)


def test_two_flows_cannot_share_a_conversation_by_accident():
    with pytest.raises(ConfigError, match="own name="):
        HandoffFlow([always("a", "")]) >> HandoffFlow([always("b", "")])
