"""Questions, pauses and answers."""

import asyncio
from datetime import date

import anyio
import pytest

from loopwright import (
    AnswerError,
    BroadcastFlow,
    ConfigError,
    CycleFlow,
    Fallback,
    LLMAgent,
    MapFlow,
    Memory,
    Paused,
    QuestionAsked,
    Retry,
    SequentialFlow,
    Throttle,
    Timeout,
    ToolCall,
    as_agent,
    ask,
    ask_first,
    current_call,
    partial_result,
)
from loopwright.core.journal.idle import IdleDetector
from loopwright.testing import ScriptedModel, tool_call
from tests.support.cancelling import no_task_left
from tests.support.journals import status

pytestmark = [pytest.mark.anyio, pytest.mark.steady_clock]


async def paused(call):
    async with no_task_left():
        with pytest.raises(Paused) as pause:
            await call
    return pause.value.questions


def texts(questions):
    return [question.text for question in questions]


async def approve(text):
    return await ask(text, returns=bool)


async def test_a_human_function_answers_with_no_store():
    async def human(question):
        return f"{question.text} {question.data} {question.path}"

    async def step(text):
        return await ask(text, data=7)

    assert (await SequentialFlow([step]).call("Q", human=human)).output == "Q 7 sequence/step"
    assert (await SequentialFlow([ask]).call("Q", human=lambda _: "A")).output == "A"
    with pytest.raises(AnswerError, match="must be of type bool"):
        await as_agent(approve).call("Q", human=lambda _: "no")


async def test_with_nobody_to_answer_the_error_names_both_ways():
    with pytest.raises(ConfigError, match=r"human=.*store="):
        await as_agent(ask).call("Q")
    with pytest.raises(ConfigError, match="inside a step"):
        await ask("Q")


async def test_a_humans_answer_is_recorded(run):
    await as_agent(ask).call("Q", **run, human=lambda _: "first")
    assert (await as_agent(ask).call("Q", **run, human=lambda _: "second")).output == "first"


async def test_a_parent_waits_for_a_tool_that_needs_approval(steps, store, run):
    def refund(amount: int) -> str:
        steps.runs["refund", current_call().replaying] += 1
        return "refunded"

    model = ScriptedModel([tool_call("refund", amount=5), "Done."])
    a = LLMAgent(name="a", model=model, tools=[refund], permissions=[ask_first("refund")])

    @as_agent
    async def flow(text):
        return await steps("b").call((await a.call(text)).output)

    events = []
    [question] = await paused(flow.call("Refund me", **run, on_event=events.append))
    assert (type(question.data), question.data.args) == (ToolCall, {"amount": 5})
    assert [e.question for e in events if isinstance(e, QuestionAsked)] == [question]
    assert (steps.runs, await status(store)) == ({}, "paused")
    result = await flow.resume("run", store=store, answers={question.id: True})
    assert (result.output, result.usage.requests, len(model.requests)) == ("Done. b", 2, 2)
    assert steps.runs == {("refund", False): 1, "b": 1}


async def swallow(text):
    try:
        return await ask(text)
    except Exception:
        return "swallowed"


@pytest.mark.parametrize(
    "make",
    [
        lambda: Retry(ask),
        lambda: Fallback([ask, str.upper]),
        lambda: Timeout(ask, 60),
        lambda: CycleFlow([ask]),
        lambda: BroadcastFlow([ask], separator="", errors="collect"),
        lambda: as_agent(swallow),
        lambda: as_agent(lambda text: as_agent(ask).call_sync(text).output),
    ],
)
async def test_nothing_swallows_a_pause(make, run):
    [question] = await paused(make().call("Q", **run))
    assert (await make().call("Q", **run, answers={question.id: "A"})).output == "A"


async def test_cleaning_up_at_a_pause_does_not_strand_the_run(steps, run):
    @as_agent
    async def flow(text):
        try:
            return await steps("a").call(await ask(text))
        finally:
            with anyio.CancelScope(shield=True):
                await steps("tidy").call(text)

    [question] = await paused(flow.call("Q", **run))
    assert (await flow.call("Q", **run, answers={question.id: "A"})).output == "A a"


async def test_the_rest_finishes_before_the_run_pauses(steps, run):
    async def slow(text):
        await anyio.sleep(0.1)
        return text

    with pytest.raises(Paused) as pause:
        await BroadcastFlow([ask, as_agent(slow) >> steps("a")]).call("Q", **run)
    assert partial_result(pause.value).steps[1].output == "Q a"


@pytest.mark.parametrize("step", [ask, Throttle(ask, concurrency=1)])
async def test_one_pause_brings_every_question_whatever_the_concurrency(step, run):
    items = list("abcdefg")
    assert texts(await paused(MapFlow(step, concurrency=2).call(items, **run))) == items


async def test_questions_are_answered_one_at_a_time_and_keep_their_ids(store, run):
    flow = MapFlow(ask)
    a, b, c = await paused(flow.call(["same"] * 3, **run))
    assert await paused(flow.resume("run", store=store, answers={b.id: "B"})) == (a, c)
    assert await paused(flow.resume("run", store=store, answers={c.id: "C", b.id: "B"})) == (a,)
    assert (await flow.resume("run", store=store, answers={a.id: "A"})).output == ["A", "B", "C"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_gathered_questions_pause_together(run):
    @as_agent
    async def flow(_):
        return await asyncio.gather(ask("a"), ask("b"), return_exceptions=True)

    answers = {q.id: q.text.upper() for q in await paused(flow.call("x", **run))}
    assert (await flow.call("x", **run, answers=answers)).output == ["A", "B"]


async def test_an_answer_arrives_in_its_type(run):
    @as_agent
    async def flow(_):
        return await ask("When?", returns=date)

    [question] = await paused(flow.call("x", **run))
    for answers in ({question.id: "2030-01-02"}, {}):
        assert (await flow.call("x", **run, answers=answers)).output == date(2030, 1, 2)


async def test_bad_answers_lose_nothing(store, run):
    flow = MapFlow(approve)
    a, b = await paused(flow.call(["a", "b"], **run))
    with pytest.raises(AnswerError, match="has no question 'nope'"):
        await flow.resume("run", store=store, answers={"nope": True})
    with pytest.raises(AnswerError, match=f"'{a.id}' must be of type bool"):
        await flow.resume("run", store=store, answers={a.id: "no", b.id: True})
    with pytest.raises(AnswerError, match="already has another answer"):
        await flow.resume("run", store=store, answers={b.id: False})
    assert await status(store) == "paused"
    assert (await flow.resume("run", store=store, answers={a.id: False})).output == [False, True]


@pytest.mark.parametrize("expires", [None, 3600])
async def test_an_answer_does_not_carry_over_to_a_changed_question(expires, run):
    amounts = iter([10, 1000, 1000, 1000])

    @as_agent
    async def flow(_):
        return await ask(f"Pay {next(amounts)}?", bool, expires=expires)

    [small] = await paused(flow.call("x", **run))
    with pytest.raises(AnswerError, match="was not used"):
        await flow.call("x", **run, answers={small.id: True})
    [large] = await paused(flow.call("x", **run))
    assert large.text == "Pay 1000?"
    assert (await flow.call("x", **run, answers={large.id: True})).output is True


async def test_a_deploy_may_change_prompts_models_and_settings(store, run):
    def agent(replies, doc, **options):
        def send(to: str) -> str:
            return "sent"

        send.__doc__ = doc
        model = ScriptedModel(replies, name=doc)
        return LLMAgent(model=model, tools=[send], permissions=[ask_first("*")], **options)

    [question] = await paused(agent([tool_call("send", to="a")], "Old.").call("Go", **run))
    new = agent(["Sent."], "New.", system_prompt="Be brief.", settings={"temperature": 0})
    assert (await new.resume("run", store=store, answers={question.id: True})).output == "Sent."


def with_own_runs(inner):
    async def item(name):
        try:
            return await inner.call(name, run_id=f"run-{name}")
        except Exception:
            return "swallowed"

    return MapFlow(item, concurrency=2)


async def test_the_questions_of_nested_runs_come_in_one_pause(steps, store, run):
    flow = with_own_runs(steps("a") >> approve)
    p, q, r = await paused(flow.call(["p", "q", "r"], **run))
    assert texts([p, q, r]) == ["p a", "q a", "r a"]
    with pytest.raises(AnswerError, match="must be of type bool"):
        await flow.resume("run", store=store, answers={p.id: True, q.id: "yes"})
    assert {info.run_id: info.status for info in await store.runs()} == {
        "run": "paused",
        "run-p": "finished",
        "run-q": "paused",
        "run-r": "paused",
    }
    result = await flow.resume("run", store=store, answers={q.id: False, r.id: True})
    assert (result.output, steps.runs) == ([True, False, True], {"a": 3})


async def test_a_nested_run_at_work_keeps_the_outer_one_from_pausing(store, run):
    slow = as_agent(lambda _: anyio.sleep(0.1), blocking=False)

    @as_agent
    async def flow(text):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: slow.call(text, run_id="inner"))
            await ask(text)

    await paused(flow.call("Q", **run))
    assert await status(store, "inner") == "finished"


def chat():
    model = ScriptedModel(lambda request: f"re {request.messages[-1].text}")
    return LLMAgent(name="chat", model=model)


async def test_a_paused_runs_turns_go_after_what_has_been_said_since(store, run):
    agent, memory = chat(), store.memory("user")
    flow = SequentialFlow([agent, ask, agent])
    await agent.call("1", memory=memory)
    [question] = await paused(flow.call("2", **run, memory=memory))
    await agent.call("3", memory=memory)
    for _ in range(2):  # the memory is kept with the run, and a replay adds nothing to it
        result = await flow.resume("run", store=store, answers={question.id: "4"})
        assert [m.text for m in result.steps[2].state.messages][::2] == ["1", "2", "4"]
        await memory.load()
        assert [m.text for m in memory["chat"]][::2] == ["1", "3", "2", "4"]


async def test_a_replay_fills_a_new_memory_and_does_not_double_the_old_one(run):
    agent, old, new = chat(), Memory(), Memory()
    for memory in (old, old, new):
        await agent.call("1", **run, memory=memory)
        assert [m.text for m in memory["chat"]] == ["1", "re 1"]


async def test_a_waiting_item_is_not_looked_at_again_for_each_later_one(monkeypatch, run):
    looks, look = [], IdleDetector._is_idle
    monkeypatch.setattr(IdleDetector, "_is_idle", lambda *args: looks.append(1) or look(*args))
    items = [f"item {n}" for n in range(120)]
    assert texts(await paused(MapFlow(approve, concurrency=4).call(items, **run))) == items
    assert len(looks) < 20 * len(items)


async def test_an_answer_with_no_json_form_does_not_pass_for_a_text(run):
    flow = as_agent(ask)
    [question] = await paused(flow.call("Name?", **run))
    with pytest.raises(AnswerError, match="no JSON form"):
        await flow.call("Name?", **run, answers={question.id: object()})
    with pytest.raises(AnswerError, match="no JSON form"):
        await flow.call("Name?", human=lambda _: object())
    assert await paused(flow.call("Name?", **run)) == (question,)


async def test_a_step_hook_can_pause_before_each_step(run, steps):
    flow = SequentialFlow([steps("a"), steps("b")])
    flow.hook(before_step=lambda step: ask(f"Run {step.name}?"))
    [first] = await paused(flow.call("x", **run))
    [second] = await paused(flow.call("x", **run, answers={first.id: "yes"}))
    assert (texts([first, second]), steps.runs) == (["Run a?", "Run b?"], {"a": 1})
    assert (await flow.call("x", **run, answers={second.id: "yes"})).output == "x a b"


@pytest.mark.parametrize("again", [True, False])
async def test_an_answer_that_an_agent_gave_is_not_asked_for_again(run, steps, again):
    deputy, asked = LLMAgent(name="deputy", model=ScriptedModel(["yes"])), []

    async def human(question):
        asked.append(question.text)
        return (await deputy.call(question.text)).output

    flow, steps.down = SequentialFlow([ask, steps("send")]), {"send"}
    with pytest.raises(ConnectionError):
        await flow.call("Go?", **run, human=human)
    steps.down = set()
    result = await flow.call("Go?", **run, human=human if again else None)
    assert (result.output, result.usage.requests, asked) == ("yes send", 1, ["Go?"])
    assert result.steps[0].usage.requests == 1


async def test_an_agent_that_answers_for_a_person_stays_out_of_the_runs_conversations(run):
    deputy, memory = chat(), Memory()
    flow = SequentialFlow([deputy, ask])

    async def human(question):
        return (await deputy.call(question.text)).output

    for _ in range(2):
        assert (await flow.call("1", **run, memory=memory, human=human)).output == "re re 1"
        assert [m.text for m in memory["chat"]] == ["1", "re 1"]


async def test_a_hooks_answers_stay_with_their_items_in_a_replay(run):
    answers, first_is_done = [], anyio.Event()

    async def draft(item):
        if item == "a":
            await first_is_done.wait()
        return "draft"

    async def review(step):
        answers.append((step.message, await ask("Accept it?")))
        first_is_done.set()

    flow, replies = MapFlow(draft).hook(after_step=review), iter(["yes", "no"])
    for _ in range(2):
        await flow.call(["a", "b"], **run, human=lambda _: next(replies))
    assert sorted(answers) == [("a", "no"), ("b", "yes")]


@pytest.mark.parametrize("hook", ["before_step", "before_call"])
async def test_a_hooks_approval_does_not_hold_for_another_message(run, steps, hook):
    guarded = SequentialFlow([steps("send")]).hook(**{hook: lambda _: ask("Send it?")})
    flow, steps.down = MapFlow(steps("fetch"), errors="collect") >> str >> guarded, {"fetch"}
    await flow.call(["a"], **run, human=lambda _: "yes")
    steps.down = set()
    [question] = await paused(flow.call(["a"], **run, retry_failed=True))
    assert steps.runs["send"] == 1
    result = await flow.call(["a"], **run, answers={question.id: "yes"})
    assert result.output == "['a fetch'] send"
