"""Code that has looked at how work ended may hand it on. Code that has not is ended first."""

import asyncio
import copy
import pickle
from dataclasses import asdict, dataclass
from tempfile import TemporaryDirectory

import anyio
import pytest

import loopwright as lw
from loopwright import CycleFlow, Flow, LLMAgent, StoppedByLimit, Verdict, as_agent
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.flows.test_rejected_work import (
    Sender,
    approve,
    denied,
    reject,
    rude,
    speechless,
    unwrapping,
)
from tests.support.graphs import gate, step

pytestmark = pytest.mark.anyio

judge = as_agent(reject)


def nosy(event):
    """Reads all that a function could, which must not count as the function's reading."""
    for value in (getattr(event, "result", None), getattr(event, "data", None)):
        if isinstance(value, lw.Result) and value.completed:
            value = value.output
        if isinstance(value, Verdict):
            bool(value)


async def outcome(make):
    """Return how `make(send)` ends, and what it sends, which is the same however it is run."""
    outcomes = []
    with TemporaryDirectory() as folder, SQLiteStore(f"{folder}/runs.db") as store:
        stored = {"store": store, "run_id": "r"}
        for options in ({}, {"on_event": nosy}, stored, stored):
            if len(outcomes) < 3:  # a replay sends nothing more
                sender = Sender()
            result = await as_agent(make(as_agent(sender))).call("x", **options)
            assert result.completed != result.rejected
            outcomes.append((result.output, result.completed, sender.sent))
    assert outcomes == outcomes[:1] * 4
    return outcomes[0]


HELD = ("rude draft", False, [])
SENT = ("sent", True, ["rude draft"])


def function(body):
    """Make a function of `body(send)`."""

    def make(send):
        async def code(_):
            return await body(send)

        return code

    return make


def flow(body):
    """Make a flow that awaits `body(send)`, without its context."""

    class Own(Flow):
        async def orchestrate(self, context, message):
            return await body(self.parts[0])

    return lambda send: Own([send])


def with_context(body):
    class Own(Flow):
        async def orchestrate(self, context, message):
            return await body(context, self.parts[0])

    return lambda send: Own([send])


async def forgets(send):
    result = await rude().call("x")
    lw.current_call().emit(result)
    print(repr(result), result.cycles, result.usage)
    return await send.call(f"Dear customer, {result}")


async def forgets_with_options(send):
    async with rude().start("x", on_event=nosy) as run:
        result = await run.result()
    return await send.call(result, budget=lw.Budget(requests=1))


async def forgets_in_a_task_group(send):
    async with anyio.create_task_group() as group:
        group.start_soon(send.call, (await rude().call("x")).output)


async def ignores_the_judge(send):
    if await judge.call("rude draft"):  # a `Result` is always true
        await send.call("rude draft")


async def ignores_the_verdict(send):
    verdict = (await judge.call("rude draft")).output
    lw.current_call().emit(verdict)
    return await send.call({"body": "rude draft"})


@pytest.mark.parametrize("kind", [function, flow])
@pytest.mark.parametrize(
    "body",
    [
        forgets,
        forgets_with_options,
        forgets_in_a_task_group,
        ignores_the_judge,
        ignores_the_verdict,
    ],
)
async def test_code_that_never_looked_ends_before_the_send(kind, body):
    assert await outcome(kind(body)) == HELD


@pytest.mark.parametrize(
    "wrap",
    [
        lambda code: as_agent(code, at_most_once=True),
        lambda code: as_agent(code).hook(alter_message_after_call=str.strip),
        lambda code: lw.Retry(code),
    ],
)
async def test_the_layers_round_it_see_a_function_that_has_returned(wrap):
    assert await outcome(lambda send: wrap(function(forgets)(send))) == HELD


@pytest.mark.parametrize("source", [lambda: rude().call_sync("x"), None])
async def test_a_plain_function_is_ended_too(source):
    def code(send):
        draft = source().output if source else "rude draft"
        if not source:
            judge.call_sync(draft)
        return send.call_sync(draft)

    assert await outcome(lambda send: lambda _: code(send)) == HELD


async def test_a_function_that_swallows_its_ending_is_still_rejected():
    async def gathers(_):
        draft = (await rude().call("x")).output
        await asyncio.gather(as_agent(send).call(draft), return_exceptions=True)
        return "all done"

    send = Sender()
    result = await anyio.to_thread.run_sync(as_agent(gathers).call_sync, "x")
    assert (result.rejected, result.stopped, send.sent) == (True, StoppedByLimit(2), [])


@pytest.mark.parametrize("source", [speechless, denied])
async def test_nor_does_a_function_hand_on_a_missing_answer(source):
    async def code(task):
        return await as_agent(send).call((await source().call(task)).output)

    send = Sender()
    result = await as_agent(code).call("x")
    assert (result.output, result.completed, send.sent) == (None, False, [])
    assert result.stopped == (await source().call("x")).stopped


async def test_a_tool_is_ended_and_its_model_is_told():
    async def mail() -> str:
        return (await forgets(as_agent(send))).output

    send = Sender()
    model = ScriptedModel([tool_call("mail"), "Sorry."])
    result = await LLMAgent(model=model, tools=[mail]).call("x")
    assert (result.output, send.sent) == ("Sorry.", [])
    assert result.state.messages[-2].text.startswith("mail did not finish")


@pytest.mark.parametrize("ending", ["completed", "rejected", "stopped", "feedback", "score"])
async def test_code_that_looked_at_the_ending_may_hand_the_draft_on(ending):
    async def escalates(send):
        result = await rude().call("x")
        getattr(result, ending)
        return await send.call(result.output)

    async def in_flow(context, send):
        result = await context.step(rude(), "x")
        getattr(result, ending)
        return await context.step(send, result.output)

    for make in (function(escalates), flow(escalates), with_context(in_flow)):
        assert await outcome(make) == SENT


@dataclass(frozen=True)
class Report(Verdict):
    issues: int = 0


@pytest.mark.parametrize(
    ("reply", "look"),
    [
        (Verdict(False), bool),
        (Verdict(False), lambda verdict: verdict.score),
        (Report(False, issues=2), lambda report: report.issues),
        (False, bool),
    ],
)
async def test_so_may_code_that_looked_at_the_verdict(reply, look):
    def say(_) -> type(reply):
        return reply

    async def fixes(send):
        look((await as_agent(say).call("rude draft")).output)
        return await send.call("rude draft")

    async def in_flow(context, send):
        look((await context.judge(say, "rude draft")).output)
        return await context.step(send, "rude draft")

    assert await outcome(function(fixes)) == await outcome(with_context(in_flow)) == SENT


async def test_code_that_never_looked_may_ask_a_judge_or_the_same_agent_again():
    def second_opinion(draft) -> Verdict:
        return Verdict(True)

    async def appeals(send):
        loop = rude()
        draft = (await loop.call((await loop.call("x")).output)).output
        await as_agent(second_opinion).call(draft)
        return await send.call(draft)

    assert await outcome(function(appeals)) == SENT


async def test_a_task_beside_the_judge_gets_the_draft_whichever_is_faster():
    async def both(send):
        async def after_the_verdict():
            await has_judged.wait()
            await send.call("rude draft")

        has_judged = anyio.Event()
        async with anyio.create_task_group() as group:
            group.start_soon(after_the_verdict)
            await judge.call("rude draft")
            has_judged.set()
        return "sent"

    assert await outcome(function(both)) == SENT


async def test_a_function_that_returns_what_its_judge_rejected_is_rejected_even_if_it_looked():
    async def gives_up(_):
        return "fine" if (await judge.call("rude draft")).output else "rude draft"

    async def asks_for_a_revision(_):
        return f"rude draft: {(await judge.call('rude draft')).output.feedback}"

    assert await outcome(function(gives_up)) == HELD
    assert await outcome(function(asks_for_a_revision)) == ("rude draft: Rude.", True, [])


async def test_a_field_that_the_approved_draft_has_too_is_no_rejected_work():
    async def retries(_):
        for body in ("rude", "kind"):
            draft = {"answer": "Paris", "body": body}
            if (await as_agent(lambda each: Verdict("kind" in each.values())).call(draft)).output:
                break
        return draft["answer"]

    assert await outcome(function(retries)) == ("Paris", True, [])


async def test_what_code_is_given_behaves_as_the_real_result_and_verdict():
    async def code(_):
        result = await rude().call("x")
        verdict = (await judge.call("draft")).output
        assert isinstance(result, lw.Result) and not copy.copy(result).completed
        assert type(verdict) is Verdict and {verdict} == {reject("draft")}
        assert asdict(pickle.loads(pickle.dumps(verdict)))["feedback"] == "Rude."
        with pytest.raises(AttributeError, match="'Verdict' object has no attribute 'reason'"):
            verdict.reason  # noqa: B018
        return verdict

    assert await outcome(function(code)) == (reject("draft"), True, [])


@pytest.mark.parametrize(
    ("fallback", "is_completed"),
    [(lambda _: "Gave up after 4 tries", True), (lambda result: f"It is {result}.", False)],
)
async def test_a_fallback_may_have_a_short_draft_in_it_by_chance(fallback, is_completed):
    loop = CycleFlow([lambda _: "4"], observer=reject)
    code = unwrapping(loop, lambda result: result.output if result.completed else fallback(result))
    assert (await outcome(lambda _: code))[1] == is_completed


@pytest.mark.parametrize(("fix", "is_completed"), [("{}, sorry", True), ("{}", False)])
async def test_what_a_fixer_has_changed_is_its_own_work(fix, is_completed):
    async def fixes(_):
        result = await rude().call("x")
        return result.completed or (await as_agent(fix.format).call(result.output)).output

    assert await outcome(function(fixes)) == (fix.format("rude draft"), is_completed, [])


@pytest.mark.parametrize(
    ("answer", "is_read", "is_completed"),
    [(True, True, True), (False, True, False), (True, False, False)],
)
async def test_a_true_approves_the_draft_only_if_the_code_reads_it(answer, is_read, is_completed):
    async def appeals(_):
        result = await rude().call("x")
        if not result.completed:
            reply = await as_agent(lambda _: answer).call(result.output)
            print(is_read and reply.output)
        return result.output

    assert await outcome(function(appeals)) == ("rude draft", is_completed, [])


def graph_with_loop():
    return lw.Graph(
        [
            step("title", "title", lambda topic: "A title"),
            step("write", "draft", lambda title, draft="": "rude draft"),
            step("judge", "verdict", lambda draft: Verdict(False, "Rude.")),
            gate("again", ["write", lw.END], lambda verdict: lw.END),
        ]
    )


def graph_with_rejected_node():
    title = step("title", "title", lambda topic: "A title")
    write = lw.node(rude(), input_name="title", output_name="draft")
    return lw.Retry(lw.Graph([title, write, step("post", "posted", lambda draft: "posted")]))


@pytest.mark.parametrize("graph", [graph_with_loop, graph_with_rejected_node])
@pytest.mark.parametrize("name", ["topic", "title", "draft"])
async def test_the_good_values_of_a_rejected_graph_go_on(graph, name):
    async def takes(_):
        return (await graph().call("cats"))[name]

    assert (await outcome(function(takes)))[1] == (name != "draft")


def advised(*, revise=str, reply="Be kinder.", is_made_inside=False, finishes=False):
    async def body(context, send):
        draft = "x" if is_made_inside else (await context.step(rude(), "x")).output
        rounds = context.rounds("round", 2)
        for round in rounds:
            if draft == "x":
                draft = (await round.step(rude(), draft)).output
            if (await round.judge(lambda _: reply, draft)).output == approve(draft):
                break
            draft = (await round.step(revise, draft)).output
        if finishes:
            return rounds.finish(needs_approval=False)
        return await context.step(send, draft)

    return with_context(body)


@pytest.mark.parametrize("is_made_inside", [False, True])
async def test_advice_does_not_make_good_a_draft_that_was_rejected_earlier(is_made_inside):
    assert await outcome(advised(is_made_inside=is_made_inside)) == HELD
    assert await outcome(advised(is_made_inside=is_made_inside, finishes=True)) == HELD


async def test_but_a_revision_or_an_approval_in_that_loop_does():
    assert await outcome(advised(revise="{}!".format)) == ("sent", True, ["rude draft!!"])
    assert await outcome(advised(reply=Verdict(True))) == SENT
