"""A hook, a `human=` or a choice that calls agents runs once, and a resume keeps what they did."""

import gc
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest

from loopwright import (
    CycleFlow,
    Fallback,
    Flow,
    Guard,
    LLMAgent,
    Memory,
    Paused,
    Retry,
    SequentialFlow,
    StoreError,
    Usage,
    as_agent,
    ask,
    current_call,
)
from loopwright.testing import ScriptedModel, ScriptedReply
from tests.support.journals import Dying, contents

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]


def counter(**options):
    """An agent that says how many messages it was sent."""
    model = ScriptedModel(lambda request: ScriptedReply(str(len(request.messages)), usage=Usage(2)))
    return LLMAgent(name="adviser", model=model, **options)


async def approve(message):
    await ask("Go on?", returns=bool)
    return message


async def through_pauses(build, message, run, **options):
    answers = {}
    while True:
        try:
            return await build().call(message, answers=answers, **run, **options)
        except Paused as pause:
            answers = {question.id: True for question in pause.questions}


class Choosing(Flow):
    async def orchestrate(self, context, message):
        adviser = self.parts[0]

        async def advice():
            return (await adviser.call(message)).output

        heard = []
        for _ in range(2):
            heard.append(await context.choose(advice))
            await context.step(approve, message)
        return [*heard, (await context.step(adviser, message)).output]


@pytest.mark.parametrize(
    "name", ["before_cycle", "after_step", "after_cycle", "alter_message_before_cycle"]
)
async def test_a_finished_hook_that_called_an_agent_does_not_run_again(name, run):
    def build(seen, adviser):
        async def hook(value):
            seen.append((await adviser.call("Well?")).output)
            return value

        return CycleFlow([approve], cycles=3).hook(**{name: hook})

    plain, stored, memory = [], [], Memory()
    expected = await build(plain, counter()).call("x", human=lambda _: True, memory=Memory())
    for _ in range(2):
        result = await through_pauses(lambda: build(stored, counter()), "x", run, memory=memory)
        assert (stored, result.usage) == (plain, expected.usage)
    assert (plain, len(memory["adviser"])) == (["1", "3", "5"], 6)


async def test_a_hook_that_asks_goes_past_its_question_once(steps, run):
    approved = Counter()

    async def confirm(step):
        await ask(f"Run {step.name}?", returns=bool)
        approved[step.name] += 1

    flow = SequentialFlow([steps("a"), steps("b"), steps("c")]).hook(before_step=confirm)
    for _ in range(2):
        assert (await through_pauses(lambda: flow, "x", run)).output == "x a b c"
    assert approved == {"a": 1, "b": 1, "c": 1}


async def test_a_hook_that_refused_is_not_asked_again_if_the_run_went_on(steps, run):
    steps.down.add("quota")
    checked = []

    def check_quota(_):
        checked.append(steps.down.copy())
        if steps.down:
            raise PermissionError

    flow = Fallback([steps("a").hook(before_call=check_quota), steps("b")]) >> approve
    with pytest.raises(Paused):
        await flow.call("x", **run)
    steps.down.clear()
    assert (await through_pauses(lambda: flow, "x", run)).output == "x b"
    assert checked == [{"quota"}]


@pytest.mark.parametrize("name", ["before_call", "after_call"])
@pytest.mark.parametrize("wrap", [as_agent, lambda step: Retry(step, attempts=2, wait=0)])
async def test_a_hook_that_failed_its_run_is_tried_again(name, wrap, steps, run):
    problems = [PermissionError]

    async def check(_):
        await steps("note").call("checking")
        for problem in problems:
            raise problem

    flow = wrap(steps("a").hook(**{name: check}))
    with pytest.raises(PermissionError):
        await flow.call("x", **run)
    problems.clear()
    assert (await flow.call("x", **run)).output == "x a"


async def test_a_function_goes_on_with_its_own_calls_after_a_skipped_hook(steps, run):
    async def work(text):
        return await approve((await steps("work").call(text)).output)

    flow = as_agent(work).hook(before_call=steps("note").call)
    assert (await through_pauses(lambda: flow, "x", run)).output == "x work"
    assert steps.runs == {"note": 1, "work": 1}


async def test_an_alter_hook_may_still_give_what_no_store_can_keep(steps, run):
    class Draft:
        pass

    async def wrap(text):
        await steps("note").call(text)
        return Draft()

    flow = SequentialFlow([lambda draft: type(draft).__name__, approve])
    flow.hook(alter_message_before_call=wrap)
    assert (await through_pauses(lambda: flow, "x", run)).output == "Draft"
    assert steps.runs == {"note": 1}


async def test_equal_choices_each_call_their_agent(run):
    numbers = count(1)
    flow = Choosing([lambda _: next(numbers)])
    assert (await through_pauses(lambda: flow, "x", run)).output == [1, 2, 3]


@pytest.mark.parametrize("whose", ["the call's", "own", "own, stored", "own, made anew"])
async def test_a_memory_has_the_turns_of_a_skipped_choice(whose, store, run):
    memories = [store.memory("m") if "stored" in whose else Memory()]

    def build():
        if "anew" in whose:
            memories.append(Memory())
        return Choosing([counter(memory=memories[-1] if "own" in whose else None)])

    options = {} if "own" in whose else {"memory": memories[0]}
    assert (await through_pauses(build, "x", run, **options)).output == ["1", "3", "5"]
    assert [each.text for each in memories[-1]["adviser"]] == ["x", "1", "x", "3", "x", "5"]


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("writes", range(1, 9))
async def test_a_memory_has_the_turns_of_a_skipped_human(writes, is_stored, store, run):
    memory = store.memory("m") if is_stored else Memory()
    adviser = counter(memory=memory)

    async def human(question):
        return (await adviser.call(question.text)).output

    flow = CycleFlow([ask], cycles=3)
    with suppress(StoreError):
        await flow.call("x", human=human, **run | {"store": Dying(store, writes)})
    assert (await flow.call("x", human=human, **run)).output == "5"
    assert [each.text for each in memory["adviser"]] == ["x", "1", "1", "3", "3", "5"]


async def test_skipped_turns_never_go_to_another_memory_of_that_name(run):
    memories = {}

    async def note(user):
        await counter(memory=memories.setdefault(user, Memory())).call(f"{user}'s secret")

    flow = SequentialFlow([approve, lambda _: "bob", as_agent(str).hook(before_call=note)])
    flow.hook(before_call=note)
    with pytest.raises(Paused):
        await flow.call("ann", **run)
    memories.clear()
    gc.collect()
    await through_pauses(lambda: flow, "ann", run)
    assert [each.text for each in memories["bob"]["adviser"]] == ["bob's secret", "1"]


async def test_a_resume_restores_the_files_that_a_hooks_agent_wrote(run, tmp_path):
    @as_agent
    def write(text):
        (current_call().workspace / "notes.txt").write_text(text)

    def read(_):
        return (current_call().workspace / "notes.txt").read_text()

    flow = SequentialFlow([approve, read]).hook(before_call=write.call)
    for folder in ("first", "second"):
        (tmp_path / folder).mkdir()
    with pytest.raises(Paused) as pause:
        await flow.call("x", workspace=tmp_path / "first", **run)
    answers = {pause.value.questions[0].id: True}
    result = await flow.call("x", workspace=tmp_path / "second", answers=answers, **run)
    assert result.output == "x"


async def test_a_guard_leaves_no_unchecked_turn_of_a_hook_in_the_journal(store, run):
    adviser = LLMAgent(name="adviser", model=ScriptedModel(["card 4111"]))
    inner = SequentialFlow([str.upper]).hook(before_call=adviser.call)
    await Guard(inner, output=lambda _: "checked").call("x", memory=Memory(), **run)
    assert "card 4111" not in await contents(store)
