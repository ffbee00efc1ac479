"""Work that was rejected, or is missing, goes on only to a judge."""

import random
from dataclasses import dataclass
from itertools import count

import anyio
import pytest
from pydantic import BaseModel

import loopwright as lw
from loopwright import (
    BestOf,
    BroadcastFlow,
    CycleFlow,
    Deny,
    Flow,
    Guard,
    LLMAgent,
    MapFlow,
    SequentialFlow,
    StoppedByGuard,
    StoppedByLimit,
    Verdict,
    as_agent,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.support.seeds import share

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]


def reject(draft):
    return Verdict(False, "Rude.")


def rude(**options):
    return CycleFlow([lambda _: "rude draft"], cycles=2, **options or {"observer": reject})


def speechless():
    def search() -> str:
        return "nothing"

    model = ScriptedModel(lambda _: tool_call("search"))
    two_turns = lw.loop(until=lw.waiting_for_user, limit=2)(lw.default_loop.turn)
    return LLMAgent(model=model, tools=[search], loop=two_turns)


def denied():
    return Guard(str, input=[lambda _: Deny("No.")])


class Sender:
    def __init__(self):
        self.sent = []

    async def call(self, message):
        self.sent.append(message)
        return "sent"


def in_function(agent):
    async def wrapper(message):
        return await agent.call(message)

    return as_agent(wrapper)


def unwrapping(agent, make=lambda result: result.output, **options):
    """Return a function that gives the agent's output, and drops its result."""

    async def wrapper(message):
        return make(await agent.call(message))

    return as_agent(wrapper, **options)


class Unwrapping(Flow):
    async def orchestrate(self, context, message):
        return (await self.parts[0].call(message)).output


class Judged(Flow):
    """Has a draft judged outside any loop, and then returns it or hands it to a last part."""

    def __init__(self, write, judges, *then, make=lambda draft, verdict: draft, **options):
        super().__init__([write, *then])
        self.judges, self.make, self.options = judges, make, options

    async def orchestrate(self, context, message):
        work = (await context.step(self.parts[0], message)).output
        for judge in self.judges:
            reply = await context.judge(judge, work, **self.options)
        for part in self.parts[1:]:
            work = (await context.step(part, self.make(work, reply.output))).output
        return work


@dataclass
class Email:
    body: str


async def every_way(flow, empty_store_file):
    """Yield the flow's result plain, watched, stored and resumed."""
    with SQLiteStore(empty_store_file) as store:
        stored = {"store": store, "run_id": "r"}
        for options in ({}, {"on_event": lambda _: None}, stored, stored):
            yield await flow.call("x", **options)


@pytest.mark.parametrize(
    "source",
    [
        rude,
        lambda: rude(until=lambda _: False),
        lambda: BestOf(lambda _: "rude draft", 2, judge=reject),
        lambda: lw.Retry(lw.Timeout(rude(), 60)),
        lambda: lw.Race([rude()]),
        lambda: Guard(rude(), output=[str.strip]),
        lambda: SequentialFlow([str, rude()], name="inner"),
        lambda: in_function(rude()),
        lambda: unwrapping(rude()),
        lambda: unwrapping(unwrapping(rude())),
        lambda: unwrapping(rude(), at_most_once=True),
        lambda: unwrapping(rude(), lambda result: lw.Result(result.text)),
        lambda: unwrapping(rude()).hook(after_call=lambda _: None),
        lambda: as_agent(lambda message: rude().call_sync(message).output),
        lambda: Unwrapping([rude()]),
    ],
)
async def test_a_sequence_ends_with_the_rejected_draft_and_its_reason(source, empty_store_file):
    send = Sender()
    async for result in every_way(source() >> send, empty_store_file):
        assert (result.output, result.stopped) == ("rude draft", StoppedByLimit(2))
        assert (result.completed, result.rejected, send.sent) == (False, True, [])


@pytest.mark.parametrize(
    "make",
    [
        lambda result: f"Dear customer, {result}",
        lambda result: {"parts": [result.output]},
        lambda result: Email(result.output),
        lambda result: result.output.upper().replace(" ", "\n"),
    ],
)
async def test_a_function_that_wraps_the_draft_in_another_value_is_rejected_too(
    make, empty_store_file
):
    send = Sender()
    async for result in every_way(unwrapping(rude(), make) >> send, empty_store_file):
        assert (result.completed, result.rejected, send.sent) == (False, True, [])


async def test_a_function_ends_as_the_agent_whose_unfinished_output_it_returns():
    send, events = Sender(), []
    result = await (unwrapping(denied()) >> send).call("x", on_event=events.append)
    assert (result.stopped, send.sent) == (StoppedByGuard("No."), [])
    assert not any(event.result.completed for event in events[-2:])
    result = await (unwrapping(rude(observer=lambda _: "Be kinder.")) >> send).call("x")
    assert (result.completed, send.sent) == (False, ["rude draft"])


@pytest.mark.parametrize(
    ("observer", "told"), [(reject, "draft did not finish"), (lambda _: "Be kinder.", "rude draft")]
)
async def test_a_model_is_told_if_a_tools_draft_was_rejected(observer, told, empty_store_file):
    async def draft() -> str:
        return (await rude(observer=observer).call("x")).output

    model = ScriptedModel(lambda request: "Sorry." if request.messages[1:] else tool_call("draft"))
    async for result in every_way(LLMAgent(model=model, tools=[draft]), empty_store_file):
        assert result.output == "Sorry."
        assert result.state.messages[-2].text.startswith(told)


BODY = 'You are "wrong",\nand always were.'


class Reply(BaseModel):
    answer: str
    body: str


def structured(observer=reject, answer="Paris"):
    def write(_) -> Reply:
        return Reply(answer=answer, body=BODY)

    return CycleFlow([write], observer=observer)


@pytest.mark.parametrize(
    "take",
    [
        lambda draft: draft.answer,
        lambda draft: f"Dear customer, {draft.body}",
        lambda draft: draft.model_dump(),
        lambda draft: draft.model_dump_json(indent=2),
    ],
)
@pytest.mark.parametrize("in_flow", [False, True])
async def test_a_field_of_a_rejected_draft_is_rejected_too(take, in_flow, empty_store_file):
    send = Sender()
    flow = unwrapping(structured(), lambda result: take(result.output)) >> send
    if in_flow:
        flow = Then(structured(), send, lambda _, draft: take(draft))
    async for result in every_way(flow, empty_store_file):
        assert (result.completed, result.rejected, send.sent) == (False, True, [])


@pytest.mark.parametrize("in_branch", [False, True])
async def test_a_field_that_an_approved_draft_has_too_goes_on(in_branch):
    async def cascade(context, message):
        await context.step(structured(), message)
        second = await context.step(CycleFlow([lambda _: Email(BODY)], observer=approve), message)
        return await context.step(send, second.output.body)

    class Cascade(Flow):
        async def orchestrate(self, context, message):
            return await (
                context.parallel([message], cascade) if in_branch else cascade(context, message)
            )

    send = Sender()
    await Cascade().call("x")
    assert send.sent == [BODY]


async def test_a_branch_cannot_hand_on_what_its_job_awaited_whatever_its_sibling_has_made():
    async def job(branch, is_sibling):
        if is_sibling:
            await branch.step(lambda _: Email(BODY), "x")
            return has_finished.set()
        await has_finished.wait()
        return await branch.step(send, (await structured().call("x")).output.body)

    class Both(Flow):
        async def orchestrate(self, context, message):
            return await context.parallel([True, False], job)

    send, has_finished = Sender(), anyio.Event()
    assert ((await Both().call("x")).rejected, send.sent) == (True, [])


@pytest.mark.parametrize("draft", [False, "", []])
async def test_a_bool_or_an_empty_draft_is_not_found_inside_another_value(draft):
    loop = CycleFlow([lambda _: draft], observer=reject)
    fallback = {"ok": False, "note": "", "items": []}
    assert (await unwrapping(loop, lambda _: fallback).call("x")).completed
    assert (await unwrapping(loop).call("x")).rejected


async def test_a_resume_knows_the_copy_that_a_replayed_step_gives(empty_store_file):
    async def relays(message):
        draft = (await CycleFlow([lambda _: [1, 2]], observer=reject).call(message)).output
        passed_on = await as_agent(lambda same: same).call(draft)
        await lw.ask("Go on?")
        return passed_on.output

    flow = as_agent(relays)
    with SQLiteStore(empty_store_file) as store:
        with pytest.raises(lw.Paused) as paused:
            await flow.call("x", store=store, run_id="r")
        answers = {paused.value.questions[0].id: "yes"}
        assert (await flow.resume("r", store=store, answers=answers)).rejected


async def test_a_yes_or_no_about_the_flows_own_message_rejects_nothing():
    class Screened(Flow):
        async def orchestrate(self, context, message):
            is_spam = (await context.judge(lambda _: False, message)).output
            return None if is_spam else await context.step(str.upper, message)

    result = await Screened().call("hello")
    assert (result.output, result.completed) == ("HELLO", True)


async def test_advice_in_a_loop_of_ones_own_does_not_make_a_rejected_draft_good():
    class Advised(Flow):
        async def orchestrate(self, context, message):
            for round in context.rounds("round", 2):
                draft = (await round.step(rude(), message)).output
                await round.judge(lambda _: "Be kinder.", draft)
            return await context.step(send, draft)

    send = Sender()
    assert ((await Advised().call("x")).rejected, send.sent) == (True, [])


@pytest.mark.parametrize(
    ("reply", "options", "is_sent"),
    [
        ("Not done yet.", {}, False),
        ("NOT APPROVED", {"break_signals": ["approved"]}, False),
        ("Don't stop at one example, and fix the errors.", {}, True),
        ("Not done yet.", {"break_signals": ()}, True),
    ],
)
async def test_an_observer_that_says_no_to_its_signal_rejects(reply, options, is_sent):
    send = Sender()
    result = await (rude(observer=lambda _: reply, **options) >> send).call("x")
    assert (bool(send.sent), result.rejected) == (is_sent, not is_sent)


def short():
    return CycleFlow([lambda _: "No"], observer=reject)


async def falls_back(message):
    result = await short().call(message)
    return result.output if result.completed else "Nothing to say."


async def asks_another(message):
    await short().call(message)
    return (await as_agent(lambda _: "No, thank you.").call(message)).output


async def wraps_another(message):
    return f"<p>{await asks_another(message)}</p>"


async def tries_again(message):
    await short().call(message)
    return (await CycleFlow([lambda _: "No"], until=bool).call(message)).output


async def appeals(message):
    draft = (await short().call(message)).output
    await as_agent(lambda _: Verdict(True)).call(draft)
    return draft


@pytest.mark.parametrize(
    "function", [falls_back, asks_another, wraps_another, tries_again, appeals]
)
async def test_a_function_that_returns_other_or_approved_work_is_completed(
    function, empty_store_file
):
    async for result in every_way(as_agent(function) >> Sender(), empty_store_file):
        assert (result.output, result.completed) == ("sent", True)


@pytest.mark.parametrize(
    ("question", "answer", "is_sent"),
    [("Send {}?", True, True), ("Send {}?", False, False), ("Is it raining?", True, False)],
)
async def test_a_person_who_is_shown_the_draft_may_approve_it(
    question, answer, is_sent, empty_store_file
):
    async def write(task):
        draft = (await rude().call(task)).output
        await lw.ask(question.format(draft), bool)
        return draft

    sender = Sender()
    flow = SequentialFlow([write, sender])
    async with SQLiteStore(empty_store_file) as store:
        with pytest.raises(lw.Paused) as paused:
            await flow.call("task", store=store, run_id="run")
        answers = {paused.value.questions[0].id: answer}
        resumed = await flow.resume("run", store=store, answers=answers)
    plain = await flow.call("task", human=lambda _: answer)
    assert resumed.completed == plain.completed == is_sent
    assert sender.sent == ["rude draft"] * 2 * is_sent


async def test_a_step_that_only_passes_the_draft_on_does_not_make_it_good():
    async def formats(message):
        draft = (await rude().call(message)).output
        return await as_agent(lambda text: f"<p>{text}</p>").call(draft)

    assert (await as_agent(formats).call("x")).rejected


async def test_a_flow_that_awaits_a_loop_itself_cannot_hand_on_its_rejected_draft():
    class Direct(Flow):
        async def orchestrate(self, context, message):
            return await context.step(self.parts[0], (await rude().call(message)).output)

    send = Sender()
    assert ((await Direct([send]).call("x")).rejected, send.sent) == (True, [])


def approve(draft):
    return Verdict(True)


@pytest.mark.parametrize("judges", [[reject], [lambda _: False], [reject, approve]])
@pytest.mark.parametrize("is_inside", [False, True])
async def test_a_judge_outside_any_loop_rejects_too(judges, is_inside, empty_store_file):
    send, parts = Sender(), (lambda _: "rude draft", judges)
    flow = Judged(*parts, send) if is_inside else Judged(*parts) >> send
    async for result in every_way(flow, empty_store_file):
        assert (result.output, result.completed, result.rejected) == ("rude draft", False, True)
    assert send.sent == []


@pytest.mark.parametrize(
    "make",
    [
        lambda draft, verdict: f"{draft}\n{verdict.feedback}",
        lambda draft, verdict: [draft, verdict],
    ],
)
async def test_a_step_that_is_given_the_feedback_too_may_revise_the_draft(make, empty_store_file):
    flow = Judged(lambda _: "rude draft", [reject], lambda _: "less rude draft", make=make)
    async for result in every_way(flow >> Sender(), empty_store_file):
        assert (result.output, result.completed) == ("sent", True)


@pytest.mark.parametrize("is_approved", [True, False])
async def test_a_judge_of_one_field_decides_on_the_whole_draft(is_approved, empty_store_file):
    def write(task) -> Email:
        return Email("rude draft")

    class Mail(Flow):
        async def orchestrate(self, context, message):
            email = (await context.step(self.parts[0], message)).output
            await context.judge(lambda _: Verdict(is_approved, "Rude."), email.body)
            return await context.step(self.parts[1], email)

    sender = Sender()
    async for result in every_way(Mail([write, sender]), empty_store_file):
        assert result.completed == bool(sender.sent) == is_approved


async def test_outside_a_loop_only_an_approval_or_keep_going_lets_the_draft_go_on():
    send = Sender()
    await Judged(rude(), [lambda _: "Be kinder."], send).call("x")
    assert send.sent == []
    await Judged(rude(), [approve], send).call("x")
    await Judged(str.upper, [reject], send, keep_going=True).call("x")
    assert send.sent == ["rude draft", "X"]


async def test_a_missing_answer_is_not_sent_to_the_next_model():
    model = ScriptedModel(["A summary."])
    result = await (speechless() >> LLMAgent(name="next", model=model)).call("x")
    assert (result.output, result.completed, result.stopped) == (None, False, StoppedByLimit(2))
    assert model.requests == []


async def test_a_missing_choice_picks_no_branch():
    send = Sender()
    result = await lw.BranchFlow(speechless(), {"a": send}, default=send).call("x")
    assert (result.completed, send.sent) == (False, [])


@pytest.mark.parametrize("part", [rude, speechless, denied])
@pytest.mark.parametrize(
    "holder",
    [
        lambda part: BroadcastFlow([str, part]),
        lambda part: BroadcastFlow([str, part], separator=" "),
        lambda part: as_agent(lambda x: [x]) >> MapFlow(part),
    ],
)
async def test_a_list_with_such_work_in_it_goes_no_further(holder, part):
    send = Sender()
    result = await (holder(part()) >> send).call("x")
    assert (result.completed, result.rejected, send.sent) == (False, True, [])
    assert result.output and result.stopped


async def test_collected_failures_go_on_but_leave_the_flow_incomplete():
    mapped = await MapFlow(int, errors="collect").call(["1", "two"])
    assert (mapped.completed, type(mapped.stopped.error)) == (False, ValueError)
    result = await (MapFlow(int, errors="collect") >> len).call(["1", "two"])
    assert (result.output, result.completed) == (2, False)


@pytest.mark.parametrize(("keep", "completed"), [(list, False), (lambda values: values[0], True)])
async def test_a_flow_that_collects_is_completed_if_it_returns_no_failure(keep, completed):
    class Survivors(Flow):
        async def orchestrate(self, context, message):
            async def job(branch, item):
                return (await branch.step(self.parts[0], item)).output

            return keep(await context.parallel(message, job, errors="collect"))

    assert (await Survivors([int]).call(["1", "two"])).completed is completed


async def test_keep_going_goes_on_but_not_past_a_denial():
    send = Sender()
    result = await (SequentialFlow([rude(), send], keep_going=True) >> str.upper).call("x")
    assert (result.output, result.completed, send.sent) == ("SENT", False, ["rude draft"])
    result = await SequentialFlow([denied(), send], keep_going=True).call("x")
    assert (result.stopped, len(send.sent)) == (StoppedByGuard("No."), 1)


async def test_an_observer_that_only_advises_rejects_nothing():
    send = Sender()
    await (rude(observer=lambda _: "Be kinder.") >> send).call("x")
    assert send.sent == ["rude draft"]


async def test_an_outer_judge_may_accept_what_an_inner_one_rejected():
    send = Sender()
    outer = CycleFlow([rude()], observer=lambda _: Verdict(True), cycles=2)
    assert (await (outer >> send).call("x")).completed
    assert send.sent == ["rude draft"]


async def test_a_step_that_is_declared_to_be_a_judge_is_given_the_work():
    def second_opinion(draft) -> Verdict:
        return Verdict(True, draft)

    for judge in (second_opinion, lw.Retry(lw.Panel([second_opinion]))):
        assert (await (rude() >> judge).call("x")).output.done


class Then(Flow):
    """Runs two parts. The second's message is made from the task and the first one's output."""

    def __init__(self, first, second, make=lambda task, output: output, **options):
        super().__init__([first, second])
        self.make, self.options = make, options

    async def orchestrate(self, context, message):
        first = await context.step(self.parts[0], message, **self.options)
        return await context.step(self.parts[1], self.make(message, first.output))


@pytest.mark.parametrize(
    "make",
    [
        lambda task, draft: draft,
        lambda task, draft: f"Dear customer, {draft}",
        lambda task, draft: {"to": task, "parts": [draft]},
    ],
)
async def test_a_flow_of_ones_own_ends_where_it_would_pass_the_work_on(make):
    send = Sender()
    result = await Then(rude(), send, make).call("x")
    assert (result.output, result.rejected, send.sent) == ("rude draft", True, [])
    assert (await Then(rude(), send, make, keep_going=True).call("x")).output == "sent"


@pytest.mark.parametrize("first", [rude, speechless])
async def test_a_flow_may_try_another_agent_on_the_task(first):
    cascade = Then(first(), str.upper, lambda task, _: f"again: {task}")
    assert (await cascade.call("no rude draft")).output == "AGAIN: NO RUDE DRAFT"


async def test_a_denial_ends_a_flow_of_ones_own_unless_it_asks_to_handle_it():
    send = Sender()
    result = await Then(denied(), send, lambda task, _: task).call("x")
    assert (result.output, result.stopped, send.sent) == (None, StoppedByGuard("No."), [])
    await Then(denied(), send, lambda task, _: task, keep_going=True).call("x")
    assert send.sent == ["x"]


async def test_a_denial_in_one_branch_lets_the_others_finish():
    class Both(Flow):
        async def orchestrate(self, context, message):
            await context.parallel(self.parts, lambda branch, part: branch.step(part, message))
            return "went on"

    send = Sender()
    result = await Both([denied(), send]).call("x")
    assert (result.output, result.stopped, send.sent) == (None, StoppedByGuard("No."), ["x"])


class Advised(Flow):
    """Takes the first part's work through a loop that only advises, and hands it to the second."""

    async def orchestrate(self, context, message):
        draft = (await context.step(self.parts[0], message)).output
        for round in context.rounds("round", 0 if draft is None else 2):
            await round.judge(as_agent(lambda _: "Advice.", blocking=False), draft)
            draft = (await round.step(as_agent(lambda same: same, blocking=False), draft)).output
        return await context.step(self.parts[1], draft)


def random_flow(seed, given):
    """Return a nesting whose plain steps log their message. Every rejected draft says BAD."""
    chance, numbers = random.Random(seed), count()

    def step():
        async def plain(message):
            given.append(message)
            return f"fine {message}"

        return as_agent(plain, name=f"plain{next(numbers)}")

    def source():
        async def write(_):
            return f"BAD {number}"

        number = next(numbers)
        return chance.choice(
            [
                lambda: CycleFlow([write], observer=reject, cycles=2),
                lambda: CycleFlow([write], until=lambda _: False, cycles=2),
                lambda: BestOf(write, 2, judge=reject),
                lambda: Guard(write, output=[lambda _: Deny("No.")]),
                lambda: Judged(write, [reject]),
                lambda: Judged(write, [reject], step()),
            ]
        )()

    def grow(depth):
        if chance.random() < depth / 4:
            return source() if chance.random() < 0.3 else step()
        a, b = grow(depth + 1), grow(depth + 1)
        return chance.choice(
            [
                lambda: a >> b,
                lambda: Then(a, b),
                lambda: Then(a, b, lambda task, output: [task, output]),
                lambda: CycleFlow([a, b], cycles=2),
                lambda: BroadcastFlow([a, b]),
                lambda: as_agent(lambda x: [x, x], blocking=False) >> MapFlow(a),
                lambda: BestOf(a, 2, judge=lambda _: 1) >> b,
                lambda: lw.Race([a, b]),
                lambda: lw.Fallback([a, b]),
                lambda: lw.Retry(a) >> b,
                lambda: lw.BranchFlow(lambda _: "a", {"a": a}) >> b,
                lambda: Guard(a, output=[lambda _: None]) >> b,
                lambda: in_function(a) >> b,
                lambda: unwrapping(a) >> b,
                lambda: unwrapping(a, lambda result: result.output and [result.output]) >> b,
                lambda: unwrapping(a, lambda r: r.output if r.completed else "fallback") >> b,
                lambda: Unwrapping([a]) >> b,
                lambda: Advised([a, b]),
                lambda: Judged(a, [lambda _: "Advice."], b),
                lambda: lw.Graph(
                    [
                        lw.node(a, name="a", input_name="x", output_name="y"),
                        lw.node(b, name="b", input_name="y", output_name="z"),
                    ],
                    output="z",
                ),
            ]
        )()

    return grow(0)


async def test_no_step_but_a_judge_is_given_rejected_work(anyio_backend):
    held_back = 0
    for seed in share(range(200), anyio_backend):
        given = []
        result = await (random_flow(seed, given) >> as_agent(given.append)).call("task")
        assert not any(word in repr(given) for word in ("BAD", "None")), seed
        assert not (result.completed and "BAD" in repr(result.output)), seed
        held_back += result.rejected
    assert 20 < held_back < 80


async def test_nor_in_a_watched_run_or_a_stored_one_or_its_replay(empty_store_file):
    with SQLiteStore(empty_store_file) as store:
        for seed in range(30):
            given, endings = [], set()
            stored = {"store": store, "run_id": str(seed)}
            for options in ({}, {"on_event": repr}, stored, stored):
                flow = random_flow(seed, given) >> as_agent(given.append, name="last")
                result = await flow.call("task", **options)
                endings.add((result.completed, result.rejected))
            assert "BAD" not in repr(given) and len(endings) == 1, seed
