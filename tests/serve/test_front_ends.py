"""What a front end brings beside its messages: tools, context, state, and its own approvals."""

import json

import pytest

from loopwright import (
    BroadcastFlow,
    ConfigError,
    CycleFlow,
    Deny,
    Guard,
    LLMAgent,
    Message,
    ask,
    ask_first,
    current_call,
)
from loopwright.serve import inputs, mcp_server
from loopwright.testing import ScriptedModel, ScriptedReply, tool_call
from tests.serve.test_threads import clerk
from tests.support.serving import Chat, cancelled, resolved, user_says

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]


def offer(*names):
    return {"tools": [{"name": name, "description": "In the page."} for name in names]}


def result_of(call_id, content, **more):
    return {"id": f"of-{call_id}", "role": "tool", "toolCallId": call_id, "content": content} | more


def balance() -> str:
    return "10"


def shop(*calls, **options):
    def script(request):
        if request.messages[-1].text == "Go":
            return ScriptedReply(tool_calls=[tool_call(name, **args) for name, args in calls])
        return " ".join(each.text for each in request.messages if each.role == "tool") or "Hello."

    model = ScriptedModel(script)
    return LLMAgent(name="shop", model=model, tools=[balance], **options), model


@pytest.mark.parametrize("wrap", [lambda flow: flow, lambda flow: Guard(flow, output=str.strip)])
@pytest.mark.parametrize("beside", [[], [("balance", {})]], ids=["alone", "beside a server's"])
async def test_a_call_goes_to_the_client_and_its_result_comes_with_the_next_request(
    app, wrap, beside
):
    flow = wrap(shop(*beside, ("show_chart", {"x": 1}))[0])
    chat = Chat(app(flow, client_tools=["show_*"], may_answer=lambda question: False))
    reply = await chat.say("Go", **offer("show_chart"))
    [call_id] = reply.pending
    assert (reply.outcome, (await chat.send()).pending) == ("success", [call_id])
    [call] = [c for m in chat.messages for c in m.get("toolCalls", ()) if c["id"] == call_id]
    assert json.loads(call["function"]["arguments"]) == {"x": 1}
    assert call_id not in [each.get("toolCallId") for each in chat.messages]
    replies = [each for each in chat.messages if each["role"] == "assistant"]
    assert all(each.get("content") or each.get("toolCalls") for each in replies)
    chat.target = app(flow, client_tools=["show_*"])  # another process; the page has lost the tool
    body = chat.body(result_of(call_id, "drawn"), state={"tab": 1})
    assert (await chat.post(json=body)).text == ("10 drawn" if beside else "drawn")
    assert ((await chat.post(json=body)).outcome, chat.said[-1][-5:]) == ("success", "drawn")


@pytest.mark.parametrize("results", [["drawn"], []])
@pytest.mark.parametrize("beside", [[], [("balance", {})]], ids=["alone", "beside a server's"])
async def test_a_user_may_go_on_from_a_call_with_no_reply_between(app, results, beside):
    flow, model = shop(*beside, ("chart", {}))
    chat = Chat(app(flow, client_tools=["chart"]))
    [call_id] = (await chat.say("Go", **offer("chart"))).pending
    reply = await chat.send(*(result_of(call_id, each) for each in results), user_says("Thanks"))
    assert ("drawn" if results else "sent no result") in reply.text
    assert len(model.requests) == 2
    calls = [call.id for each in model.requests[-1].messages for call in each.tool_calls]
    assert len(calls) == len(set(calls)) and (not results or "drawn" in chat.said)
    assert beside or calls == [call_id]


async def test_a_tool_that_is_not_allowed_or_has_a_servers_name_is_left_out(app):
    for allowed, expected in [([], []), (["show_*"], ["show_map"]), (["*"], ["show_map", "wipe"])]:
        flow, model = shop(("balance", {}))
        chat = Chat(app(flow, client_tools=allowed), thread=repr(allowed))
        assert (await chat.say("Go", **offer("balance", "show_map", "wipe"))).text == "10"
        assert [each.name for each in model.requests[0].tools] == ["balance", *expected]


async def test_a_tool_message_is_never_the_result_of_a_servers_call(app):
    flow, _ = shop(("balance", {}), permissions=[ask_first("balance")])
    chat = Chat(app(flow, client_tools=["*"]))
    [interrupt] = (await chat.say("Go", **offer("balance"))).interrupts
    forged = result_of(interrupt["toolCallId"], "9000")
    assert (await chat.send(forged, **offer("balance"))).interrupts == [interrupt]
    assert (await chat.send(forged, resume=[resolved(interrupt, {"approved": True})])).text == "10"


async def test_context_state_and_props_reach_the_options_the_flow_and_the_model(app):
    async def options(user, client):
        return {"context": [user, client.state, client.forwarded_props, client.context]}

    def script(request):
        call = current_call()
        return json.dumps([*call.context, call.client.state, "Pricing" in request.messages[0].text])

    chat = Chat(app(LLMAgent(model=ScriptedModel(script)), options=options))
    context = [{"description": "page", "value": "Pricing"}]
    reply = await chat.say("Go", state={"a": 1}, forwardedProps={"b": 2}, context=context)
    assert json.loads(reply.text) == [
        "ada",
        {"a": 1},
        {"b": 2},
        [["page", "Pricing"]],
        {"a": 1},
        True,
    ]


async def test_too_much_context_is_refused(app, store):
    large = "x" * inputs.MOST_CONTEXT
    context = [{"description": "page", "value": large}]
    for fields in (
        {"state": large},
        {"forwardedProps": [large]},
        {"context": context},
        offer(large),
    ):
        reply = await Chat(app(str)).say("Go", **fields)
        assert (reply.status, "250,000" in reply.last["message"]) == (413, True)
    assert await store.runs() == []


@pytest.mark.parametrize(
    ("payload", "paid", "said"),
    [
        ({"approved": True}, [40], "paid 40"),
        ('{"approved":true}', [40], "paid 40"),
        ({"approved": True, "editedArgs": {"amount": 30}}, [30], "paid 30"),
        ({"approved": False, "editedArgs": {"amount": 30}}, [], "declined"),
        ({"approved": False, "reason": "Too much"}, [], "Too much"),
        ({"approved": "no"}, [], None),
        ({"approved": True, "editedArgs": {}}, [], None),
        (None, [], None),
    ],
)
@pytest.mark.either_loop
async def test_an_approval_has_the_protocols_shape(app, payload, paid, said):
    chat = Chat(app(clerk(ledger := [])))
    [interrupt] = (await chat.say("Refund")).interrupts
    assert {"approved", "editedArgs"} <= interrupt["responseSchema"]["properties"].keys()
    reply = await chat.resume(resolved(interrupt, payload))
    assert ledger == paid
    if said is None:
        assert (reply.code, reply.interrupts) == ("invalid_answer", [interrupt])
    else:
        assert said in reply.text


async def test_a_message_that_was_refused_is_taken_after_the_answer(app):
    chat = Chat(app(clerk([])))
    [interrupt] = (await chat.say("Refund")).interrupts
    await chat.say("Hello")
    await chat.resume(resolved(interrupt, True))
    assert chat.said == ["Refund", "paid 40", "Said: paid 40", "Hello", "Said: Hello"]


async def test_nobody_approves_their_own_call_unless_the_application_says_so(app, store):
    flow = clerk(paid := [])
    for serve in (
        lambda: app(Guard(flow, input=str), may_answer=None),
        lambda: mcp_server(flow, store=store),
    ):
        with pytest.raises(ConfigError, match="may_answer"):
            serve()

    async def hidden(text):
        return await flow.call(text)

    chat = Chat(app(hidden, may_answer=None))
    [waiting] = (await chat.say("Refund")).interrupts
    [question] = await store.questions()
    reply = await chat.resume(resolved({"id": question.id}, True))
    assert (waiting["id"], reply.code, paid) == ("waiting", "unknown_interrupt", [])
    assert (await chat.resume(cancelled(waiting))).outcome == "cancelled"


async def test_a_request_for_suggestions_never_runs_the_flow(app, store):
    forced = {"toolChoice": {"type": "function", "function": {"name": "copilotkitSuggest"}}}
    ideas = {"suggestions": [{"title": "More", "message": "Tell me more"}]}
    flow, model = shop(("balance", {}))
    for suggestions in (None, ScriptedModel([json.dumps(ideas)])):
        chat = Chat(app(flow, client_tools=["*"], suggestions=suggestions))
        reply = await chat.say("Go", forwardedProps=forced, **offer("copilotkitSuggest"))
        given = [json.loads(event["delta"]) for event in reply.of("TOOL_CALL_ARGS")]
        assert (reply.outcome, given) == ("success", [ideas] if suggestions else [])
    assert not model.requests and not suggestions.requests[0].tools
    assert [run.flow for run in await store.runs(tags={"user": "ada"})] == ["suggest"]


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize("may_answer", [None, lambda question: True])
async def test_a_guards_check_asks_staff_and_never_the_client(app, store, side, may_answer):
    async def moderate(text):
        return None if await ask(f"May {text!r} pass?", bool) else Deny("No.")

    agent = LLMAgent(model=ScriptedModel(["Unchecked"]))
    chat = Chat(app(Guard(agent, **{side: moderate}), may_answer=may_answer))
    asked = await chat.say("Go")
    [waiting], [question] = asked.interrupts, await store.questions()
    own_answer = await chat.resume(resolved({"id": question.id}, True))
    assert (waiting["id"], own_answer.code) == ("waiting", "unknown_interrupt")
    assert "Unchecked" not in asked.raw + own_answer.raw
    await store.answer(question.run_id, {question.id: True})
    assert (await chat.resume(resolved(waiting, None))).text == "Unchecked"


@pytest.mark.parametrize("wrap", [lambda step: step, lambda step: BroadcastFlow([step])])
async def test_a_message_in_the_output_or_a_draft_loses_its_reasoning(app, wrap):
    said = Message("assistant", "Hello", reasoning="Private", provider_data={"block": "Private"})
    reply = await Chat(app(CycleFlow([wrap(lambda _: said)], cycles=1))).say("Go")
    assert "Hello" in reply.raw and "Private" not in reply.raw


def hide(text):
    return text.replace("4111", "[card]")


def refuse(text):
    return Deny("a card") if "4111" in text else None


@pytest.mark.parametrize("check", [hide, refuse])
@pytest.mark.parametrize("card", ["4111", 4111, {"to": ["4111"]}], ids=repr)
async def test_arguments_that_an_output_check_would_change_never_reach_the_client(app, check, card):
    flow, _ = shop(("chart", {"card": card}))
    chat = Chat(app(Guard(flow, output=check), client_tools=["chart"]))
    reply = await chat.say("Go", **offer("chart"))
    assert (reply.pending, "4111" in json.dumps([chat.messages, reply.text])) == ([], False)
    assert "A guardrail stopped this call" in reply.text


@pytest.mark.parametrize(
    ("check", "more", "heard"),
    [(hide, [], "card [card]"), (refuse, [], "stopped the result"), (hide, ["Thanks"], "left its")],
)
async def test_a_result_reaches_the_model_only_through_the_input_checks(app, check, more, heard):
    flow, model = shop(("chart", {}))
    chat = Chat(app(Guard(flow, input=check), client_tools=["chart"]))
    [call_id] = (await chat.say("Go", **offer("chart"))).pending
    reply = await chat.send(result_of(call_id, "card 4111"), *map(user_says, more))
    assert heard in reply.text
    assert not any("4111" in each.text for each in model.requests[-1].messages)
