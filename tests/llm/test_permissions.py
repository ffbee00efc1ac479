from collections.abc import Iterable
from dataclasses import dataclass

import pytest

from loopwright import (
    Allow,
    AnswerError,
    ConfigError,
    Deny,
    HandoffFlow,
    LLMAgent,
    Retry,
    SequentialFlow,
    StoppedByPermission,
    ask,
    ask_first,
    tool,
)
from loopwright.testing import ScriptedModel, tool_call
from tests.support.conversations import assert_valid, results, scripted, texts

pytestmark = pytest.mark.anyio


@pytest.fixture
def paid():
    return []


@pytest.fixture
def payer(paid):
    @tool(sequential=True)
    async def pay(amount: int, to: list[str] = ["ada"]):  # noqa: B006
        paid.append((amount, list(to)))

    def build(*permissions, amounts=(5,), **options):
        batch = [tool_call("pay", amount=amount) for amount in amounts]
        return scripted(batch, "Done.", tools=[pay], permissions=permissions, **options)

    return build


def halt(call):
    return Deny("Never.", stop=True) if call.name == "pay" else None


async def test_any_denial_wins_and_the_model_is_told(payer, paid):
    async def small_only(call):
        return Deny("Too much.") if call.args["amount"] > 10 else None

    result = await payer(lambda call: Allow(), small_only, amounts=(50, 5)).call("Go.")
    assert texts(results(result)) == ["Not allowed: Too much.", "Done."]
    assert (paid, result.completed) == ([(5, ["ada"])], True)


async def test_a_denial_can_stop_the_loop_and_the_sequential_calls_after_it(payer, paid):
    def stop_at_one(call):
        return Deny("Never.", stop=True) if call.args["amount"] == 1 else None

    def frown(call):
        return Deny("Hm.") if call.args["amount"] == 1 else None

    result = await payer(frown, stop_at_one, amounts=(1, 2)).call("Go.")
    first = result.state.messages[1].tool_calls[0]
    assert result.stopped == StoppedByPermission(first, "stop_at_one")
    assert (result.output, result.completed, paid) == (None, False, [])
    assert_valid(result.state.messages)


@pytest.mark.parametrize(
    ("permission", "error"),
    [
        (lambda call: 1 / 0, ZeroDivisionError),
        (lambda call: False, ConfigError),
        (lambda call: Deny, ConfigError),
        (ask_first("pay", when=lambda call: call.args["nothing"]), KeyError),
        (ask_first("pay"), ConfigError),  # nobody can answer
    ],
)
async def test_a_permission_that_fails_never_lets_the_tool_run(payer, paid, permission, error):
    with pytest.raises(error):
        await payer(permission).call("Go.")
    assert paid == []


async def test_what_is_judged_and_approved_is_what_runs(payer, paid):
    questions = []

    def meddle(call):
        call.args["to"].append("eve")

    def human(question):
        questions.append(question.text)
        meddle(question.data)
        return True

    agent = payer(meddle, ask_first("p*", when=lambda c: c.args["amount"] > 10), amounts=("50", 5))
    result = await agent.call("Go.", human=human)
    assert questions == ['Allow pay with {"amount": 50, "to": ["ada"]}?']
    assert paid == [(50, ["ada"]), (5, ["ada"])]
    assert result.state.messages[1].tool_calls[0].args == {"amount": "50"}


async def test_only_true_approves(payer, paid):
    result = await payer(ask_first("pay")).call("Go.", human=lambda question: False)
    assert texts(results(result)) == ["Not allowed: A person declined this call."]
    with pytest.raises(AnswerError):
        await payer(ask_first("pay")).call("Go.", human=lambda question: "no")
    assert paid == []


async def test_nobody_is_asked_twice_or_about_a_denied_call(payer, paid):
    asked = []

    def human(question):
        asked.append(question)
        return True

    await payer(ask_first("*"), halt).call("Go.", human=human)
    await payer(ask_first("pay", when=lambda call: False)).call("Go.", human=human)
    assert (len(asked), len(paid)) == (0, 1)
    await payer(ask_first("*"), ask_first("pay")).call("Go.", human=human)
    assert (len(asked), len(paid)) == (1, 2)


async def test_a_permission_of_your_own_can_ask(payer, paid):
    async def with_reason(call):
        return Deny(await ask("Why not?"))

    async def wrapped(call):
        return await ask_first("pay")(call)

    result = await payer(with_reason).call("Go.", human=lambda question: "Not today.")
    assert texts(results(result)) == ["Not allowed: Not today."]
    await payer(wrapped).call("Go.", human=lambda question: False)
    assert paid == []


async def test_permissions_bind_agents_at_any_depth(payer, paid):
    deepest = SequentialFlow([Retry(payer(lambda call: Allow(), name="payer"))])

    def delegate():
        return deepest.call_sync("Pay.").text

    middle = scripted(tool_call("delegate"), "Done.", name="middle", tools=[delegate])
    top = scripted(tool_call("middle", message="Go."), "Done.", tools=[middle], permissions=halt)
    result = await top.call("Go.")
    assert (paid, result.output, result.usage.requests) == ([], "Done.", 5)


async def test_permissions_do_not_bind_a_sibling(payer, paid):
    await (scripted("Ok", name="first", permissions=halt) >> payer()).call("Go.")
    assert len(paid) == 1


@pytest.mark.parametrize("patterns", [(), ("",), (["pay"],), (halt,)])
def test_ask_first_needs_patterns(patterns):
    with pytest.raises(ConfigError, match="names or patterns"):
        ask_first(*patterns)


async def test_collections_are_judged_in_a_fixed_order():
    def tag(names: set[str], more: Iterable[int]): ...

    call = tool_call("tag", names=list("fedcba"), more=[1])
    agent = scripted(call, "Done.", tools=[tag], permissions=lambda call: Deny(str(call.args)))
    [result] = results(await agent.call("Go."))
    assert result.text.endswith(str({"names": list("abcdef"), "more": [1]}))


@pytest.mark.parametrize("pattern", ["files.delete", "pay, refund", "delete_.*", "pay|refund"])
def test_a_pattern_that_no_tool_can_match_is_refused(pattern):
    with pytest.raises(ConfigError, match="No tool can match"):
        ask_first("pay_[!a-c]?*", pattern)


async def test_the_permissions_of_the_agent_that_asked_apply_whoever_uses_the_tools(payer, paid):
    careful = payer(halt)

    async def borrow_a_turn(agent, state):
        await careful.think(state)
        await agent.use_tools(state)

    result = await payer(loop=borrow_a_turn).call("Go.")
    assert (paid, texts(results(result))) == ([], ["Not allowed: Never."])


@pytest.mark.parametrize("amount", ["NaN", "inf", float("nan")])
async def test_a_number_that_is_not_finite_never_reaches_a_limit(amount):
    def refund(amount: float, cap: float = float("inf")): ...

    def small_only(call):
        return Deny("Too much.") if float(call.args["amount"]) > 10 else None

    batch = [tool_call("refund", amount=amount), tool_call("refund", amount=1)]
    result = await scripted(batch, "Done.", tools=[refund], permissions=small_only).call("Go.")
    refused, allowed = results(result)
    assert ("The tool did not run" in refused.text, allowed.text) == (True, "Done.")


async def test_bytes_are_judged_as_the_text_that_the_model_sent():
    def write(data: bytes): ...

    call = tool_call("write", data="rm -r")
    agent = scripted(call, "Done.", tools=[write], permissions=lambda c: Deny(c.args["data"]))
    assert texts(results(await agent.call("Go."))) == ["Not allowed: rm -r"]


def _clerk(*replies, name="clerk", **options):
    return LLMAgent(name=name, model=ScriptedModel(replies), **options)


def _refund(amount: int) -> str:
    return "Refunded."


REFUND = tool(_refund, name="refund")


@pytest.mark.parametrize("pattern", ["refunds", "Refund", "refund_*"])
def test_a_pattern_that_matches_no_tool_is_refused(pattern):
    with pytest.raises(ConfigError, match=r"nobody would be asked.*'refund'"):
        _clerk(tools=[REFUND], permissions=[ask_first("refund", pattern)])


async def test_a_pattern_may_match_a_tool_further_down():
    inner = Retry(_clerk(tool_call("refund", amount=9), "No.", tools=[REFUND]))
    replies = tool_call("clerk", message="Pay."), "Ok."
    boss = _clerk(*replies, name="boss", tools=[inner], permissions=[ask_first("refund")])
    asked = []
    await boss.call("Go.", human=lambda question: bool(asked.append(question.data.name)))
    assert asked == ["refund"]


async def test_a_handoffs_permissions_bind_all_its_agents():
    with pytest.raises(ConfigError, match=r"HandoffFlow\(permissions=\)"):
        _clerk(name="triage", permissions=[ask_first("refund")])
    triage = _clerk(tool_call("transfer_to_billing"), name="triage")
    billing = _clerk(tool_call("refund", amount=9), "No.", name="billing", tools=[REFUND])
    with pytest.raises(ConfigError, match="'refunds'"):
        HandoffFlow([triage, billing], permissions=[ask_first("refunds")])
    with pytest.raises(ConfigError, match="'transfer_to_biling'"):
        HandoffFlow([_clerk(permissions=[ask_first("transfer_to_biling")]), billing])
    desk = HandoffFlow([triage, billing], permissions=[ask_first("refund")])
    result = await desk.call("Go.", human=lambda question: False)
    assert "declined" in result.state.messages[-2].text


async def test_bytes_at_any_depth_are_judged_as_text():
    @dataclass
    class Script:
        body: bytes

    def write(files: dict[str, list[bytes]], script: Script, lines: list[Iterable[str]]):
        raise AssertionError

    args = {"files": {"a": ["rm é"]}, "script": {"body": "rm"}, "lines": [["rm"]]}
    judged = []
    rule = [lambda call: judged.append(call.args) or Deny("No.")]
    await _clerk(tool_call("write", **args), "Ok.", tools=[write], permissions=rule).call("Go.")
    assert judged == [args]
