"""A loop that says it is completed returns the draft that was accepted."""

import threading
from types import SimpleNamespace

import pytest

from loopwright import (
    BroadcastFlow,
    Budget,
    ConfigError,
    CycleFlow,
    Deny,
    LLMAgent,
    Result,
    StoppedByLimit,
    StoppedByStall,
    Usage,
    Verdict,
    as_agent,
    current_cycle,
    partial_result,
)
from loopwright.testing import ScriptedModel, tool_call
from tests.support.cycles import says, write

pytestmark = pytest.mark.anyio


def ping() -> str:
    """Ping."""
    return "pong"


def stopped_by_a_permission(*replies):
    model = ScriptedModel(list(replies))
    return LLMAgent(model=model, tools=[ping], permissions=[lambda _: Deny("no", stop=True)])


@pytest.mark.parametrize(
    ("reply", "until"),
    [
        (Verdict(True, score=8), None),
        (Verdict(True), None),
        ("done", None),
        ("more", "draft 2".__eq__),
    ],
)
async def test_an_accepted_draft_beats_a_rejected_one_with_a_higher_score(reply, until):
    observer = says(Verdict(False, "more", 9), reply)
    flow = CycleFlow([write], observer=observer, until=until, cycles=3, returns="best")
    result = await flow.call("")
    assert (result.output, result.completed) == ("draft 2", True)


@pytest.mark.parametrize("reply", [Verdict(False, "more"), "Score: 7/10"])
@pytest.mark.parametrize("option", ["returns", "revise"])
async def test_best_with_no_score_is_refused_in_the_first_cycle(option, reply):
    flow = CycleFlow([write], observer=says(reply), cycles=5, **{option: "best"})
    with pytest.raises(ConfigError, match=f'{option}="best".*no score') as caught:
        await flow.call("")
    assert partial_result(caught.value).output == "draft 1"


async def test_best_needs_no_score_from_an_approval():
    flow = CycleFlow([write], observer=says(Verdict(True)), cycles=2, returns="best")
    assert (await flow.call("")).output == "draft 1"


def grow(_):
    draft = current_cycle().draft or {"lines": []}
    draft["lines"].append(current_cycle().number)
    return draft


async def test_a_draft_that_is_changed_in_place_is_kept_as_it_was_judged():
    observer = says(*(Verdict(False, "more", score) for score in (9, 1, 2)))
    result = await CycleFlow([grow], observer=observer, cycles=3, returns="best").call("")
    assert (result.output, result.score) == ({"lines": [1]}, 9)
    assert [record.draft["lines"] for record in result.history] == [[1], [1, 2], [1, 2, 3]]

    result = await CycleFlow([grow], observer=observer, cycles=3, revise="best").call("")
    assert [record.draft["lines"] for record in result.history] == [[1], [1, 2], [1, 3]]


async def test_a_kept_list_of_flat_dicts_has_a_repeated_one_as_one_copy():
    turn = {"role": "user"}
    result = await CycleFlow([lambda _: [turn, {}, turn]], cycles=1).call("")
    turn.clear()
    first, _, last = result.history[0].draft
    assert first == {"role": "user"} and first is last


async def test_a_kept_draft_shares_nothing_with_the_draft_and_has_its_shape():
    part = {"tags": {"a"}, "lines": [[1]]}
    draft = [part, (part,)]
    draft.append(draft)
    kept = (await CycleFlow([lambda _: draft], cycles=1).call("")).history[0].draft
    part["tags"].clear()
    part["lines"][0].clear()
    assert kept[0] == {"tags": {"a"}, "lines": [[1]]}
    assert kept[1][0] is kept[0] and kept[2] is kept


async def test_a_cycle_that_is_cut_short_does_not_spoil_the_draft_before_it():
    def pay(draft):
        return Result(draft, usage=Usage(requests=1))

    result = await CycleFlow([grow, pay], cycles=3, budget=Budget(requests=1)).call("")
    assert (result.output, result.completed) == ({"lines": [1]}, False)


async def test_the_accepted_draft_is_returned_itself():
    draft = ["a"]
    assert (await CycleFlow([lambda _: draft], until=len).call("")).output is draft


class Sketch:
    lines = 0


@pytest.mark.parametrize(("added", "stopped"), [(0, StoppedByStall()), (1, StoppedByLimit(4))])
async def test_progress_is_seen_in_an_object_with_no_equality(added, stopped):
    def draw(sketch):
        sketch.lines += added
        return sketch

    assert (await CycleFlow([draw], cycles=4, patience=1).call(Sketch())).stopped == stopped


async def test_a_draft_that_cannot_be_copied_is_refused_only_where_the_best_would_be_lost():
    draft = [threading.Lock()]
    observer = says(Verdict(False, "more", 9), Verdict(False, "more", 1))
    assert (await CycleFlow([lambda _: draft], observer=observer, cycles=2).call("")).cycles == 2
    with pytest.raises(ConfigError, match="same list, which cannot be copied"):
        await CycleFlow([lambda _: draft], observer=observer, cycles=2, returns="best").call("")


@pytest.mark.parametrize(
    "observer",
    [
        BroadcastFlow([says(Verdict(True), Verdict(True))] * 2),
        *(
            says(reply, reply)
            for reply in (
                {"done": True},
                {"approved": False, "why": "long"},
                SimpleNamespace(done=True),
                {"style": Verdict(True)},
                (True, "good"),
            )
        ),
    ],
)
async def test_a_reply_that_only_looks_like_a_verdict_is_refused_in_the_first_cycle(observer):
    with pytest.raises(ConfigError, match="never end the loop.*Verdict.*Panel") as caught:
        await CycleFlow([write], observer=observer, cycles=2).call("")
    assert partial_result(caught.value).output == "draft 1"


async def test_structured_feedback_is_no_mistake():
    observer = says(["too long"], {"line": 3, "done": ["title"]}, "done")
    assert (await CycleFlow([write], observer=observer, cycles=3).call("")).completed


async def test_until_reads_a_verdict_and_an_agents_result():
    def judge(draft):
        return Verdict(draft == "draft 2")

    for until in (judge, as_agent(judge).call, as_agent("draft 2".__eq__, name="equal").call):
        result = await CycleFlow([write], until=until, cycles=3).call("")
        assert (result.output, result.completed) == ("draft 2", True)


@pytest.mark.parametrize(("hook", "output"), [(str.upper, "DRAFT 2"), ("{}?".format, "draft 2")])
async def test_a_hook_may_tidy_an_accepted_draft_but_not_spoil_it(hook, output):
    flow = CycleFlow([write], until=lambda draft: draft.endswith("2"), cycles=3)
    result = await flow.hook(alter_message_after_cycle=hook).call("")
    assert (result.output, result.completed) == (output, True)


async def test_approving_a_draft_that_was_never_written_is_no_success():
    writer = stopped_by_a_permission(tool_call("ping"))
    result = await CycleFlow([writer], observer=says(Verdict(True))).call("task")
    assert (result.output, result.completed) == (None, False)


async def test_a_fixed_count_is_completed_only_if_all_its_last_steps_are():
    capped = CycleFlow([write], observer=says("more"))
    assert not (await CycleFlow([capped, str.upper], cycles=2).call("")).completed
