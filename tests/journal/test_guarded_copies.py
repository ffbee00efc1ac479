"""The events and the questions of a guard's emptied steps lose its text too."""

import pytest

from loopwright import (
    AnswerError,
    Client,
    ClientResult,
    Guard,
    LLMAgent,
    Paused,
    ReplayError,
    Retry,
    ToolCall,
    as_agent,
    ask,
    current_call,
)
from loopwright.models import ToolSpec
from loopwright.stores import read_run
from loopwright.testing import ScriptedModel
from tests.journal.test_guarded_waits import CARD, Desk, hide, kept, wait

pytestmark = pytest.mark.anyio
ON_BOTH_STORES = True


async def everything(store):
    return await kept(store) + repr(await store.questions(run_id="run", answered=True))


async def answer_all(flow, store, answer):
    """Run a flow to its end, and return the answers that it was last given."""
    answers = {}
    while True:
        try:
            await flow.call("go", store=store, run_id="run")
            return answers
        except Paused as paused:
            answers = {paused.questions[0].id: answer}
            await store.answer("run", answers, by="ann")


async def review(text):
    await ask(f"Is {text} fine?", bool, data=[text])


async def test_an_answer_that_a_guard_changes_goes_and_who_gave_it_stays(store, run):
    flow = as_agent(lambda _: "Your card?") >> ask >> Desk().guard
    answers = await answer_all(flow, store, CARD)
    assert CARD not in await everything(store)
    [question] = await store.questions(run_id="run", answered=True)
    assert (question.answer, question.answered_by) == (None, "ann")
    assert question.answered is not None

    await store.answer("run", answers)  # a second click
    assert (await flow.call("go", answers=answers, **run)).output == "heard 1"
    with pytest.raises(AnswerError, match="already answered"):
        await store.answer("run", {question.id: "another"})
    with pytest.raises(AnswerError, match="another answer"):
        await flow.call("go", answers={question.id: "another"}, **run)


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize("is_changed", [True, False])
async def test_a_checks_question_stays_only_if_its_text_has_passed(store, side, is_changed):
    checks = {side: [review, hide] if is_changed else [review]}
    await answer_all(Desk().fetch >> Guard(str, **checks), store, True)
    [question] = await store.questions(run_id="run", answered=True)
    assert question.answer is True
    assert (CARD in repr(question)) is not is_changed
    assert (CARD in repr([event async for event in store.follow("run")])) is not is_changed


@pytest.mark.parametrize("is_aborted", [False, True])
async def test_the_events_before_a_guard_keep_their_places_and_lose_their_text(
    store, run, is_aborted
):
    async def look_up(card: str) -> str:
        await current_call().emit(card)
        tried.append(card)
        if len(tried) == 1:
            raise ConnectionError(card)
        return card

    @as_agent
    async def own_code(message):
        found = await (first >> Retry(look_up, wait=0)).call(message)
        return await wait((await Desk().guard.call(found.output)).output)

    tried = []
    replies = [ToolCall("str", {"card": CARD}, "c1"), CARD]
    first = LLMAgent(name="first", tools=[look_up], model=ScriptedModel(replies))
    with pytest.raises(Paused):
        await own_code.call("go", **run)
    if is_aborted:
        await store.abort("run")
    else:
        await own_code.resume("run", store=store, human=bool)
    events = [event async for event in store.follow("run")]
    assert [event.position for event in events] == list(range(1, len(events) + 1))
    assert [event.text for event in events if event.type == "text_delta"] == ["", "heard 1"]
    assert CARD not in await everything(store)


async def test_a_result_with_no_stored_form_keeps_no_card_and_is_not_replayed(store, run):
    desk = Desk()

    @as_agent
    async def own_code(message):
        await desk.guard.call((await desk.fetch.call(message)).output)
        return object()

    assert (await own_code.call("go", **run)).completed
    assert CARD not in await kept(store)
    with pytest.raises(ReplayError, match="no stored form"):
        await own_code.call("go", **run)
    assert (await read_run("run", store=store)).info.status == "finished"
    assert len(desk.fetched) == 1


async def test_a_front_ends_result_stays_only_as_it_has_passed(store, run):
    model = ScriptedModel([ToolCall("read_form", {}, "c1"), "Thanks."])
    flow = Guard(LLMAgent(model=model), input=hide)
    client = Client(tools=[ToolSpec("read_form", "Read the form.", {"type": "object"})])
    with pytest.raises(Paused) as paused:
        await flow.call("go", client=client, **run)
    await store.answer("run", {paused.value.questions[0].id: ClientResult(CARD)})
    assert (await flow.resume("run", store=store)).output == "Thanks."
    assert CARD not in await everything(store)
