"""Flows in one evaluation pay once for a reply that several of them need."""

from itertools import count

import anyio
import pytest

from loopwright import (
    BestOf,
    Budget,
    Cache,
    Critic,
    CycleFlow,
    Guard,
    LLMAgent,
    ModelError,
    Race,
    Retry,
    Timeout,
    Usage,
    Verdict,
)
from loopwright.datasets import evaluate, run_rows
from loopwright.datasets.evaluator import Evaluator
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, ScriptedReply

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.pairwise("anyio_backend"),
    pytest.mark.filterwarnings("ignore::loopwright.LoopwrightWarning"),
]

ROWS = [{"q": f"q{n}"} for n in range(4)]
CENT = Usage(1, 1, cost=0.01)


def number(output, row):
    return float(output)


def counting(delay=0.0, name="scripted"):
    """Return a model whose every reply is a new number, and costs a cent."""
    turns = count(1)
    return ScriptedModel(
        lambda _: ScriptedReply(str(next(turns)), usage=CENT, delay=delay), name=name
    )


def agent(model, **settings):
    return LLMAgent(model=model, remember=False, **settings)


def asking(writer, times, **settings):
    """Return a loop that makes the very same request so many times."""

    async def again(_):
        return await writer.call("again")

    return CycleFlow([again], cycles=times, **settings)


def drafts(flow):
    runs = [run for row in flow.rows.values() for run in row.repeats or [row]]
    return [[each.draft for each in run.drafts] for run in runs]


@pytest.fixture(params=["cache", "store"])
def kept(request, tmp_path, empty_store_file):
    with SQLiteStore(empty_store_file) as store:
        yield {"cache": Cache(tmp_path / "cache")} if request.param == "cache" else {"store": store}


@pytest.mark.parametrize("delay", [0, 0.01])
async def test_a_flow_costs_what_it_would_alone_and_each_reply_is_paid_once(delay):
    writer = agent(model := counting(delay))
    flows = {f"{n} tries": asking(writer, n) for n in (1, 2, 3)}
    found = await evaluate(flows, ROWS, scorer=number, repeats=2)
    assert [flow.cost for flow in found.values()] == [0.08, 0.16, 0.24]
    assert (found.spent.cost, found.spent.requests, len(model.requests)) == (0.24, 24, 24)
    assert [row[:2] for row in drafts(found["3 tries"])] == drafts(found["2 tries"])
    assert len({each for run in drafts(found["3 tries"]) for each in run}) == 24


async def test_a_draft_is_shared_wherever_in_a_flow_it_is_asked_for():
    writer = agent(model := counting())
    flows = {"once": writer, "three": BestOf(writer, 3, judge=float)}
    found = await evaluate(flows | {"five": BestOf(writer, 5, judge=float)}, ROWS, scorer=number)
    assert [flow.usage.requests for flow in found.values()] == [4, 12, 20]
    assert len(model.requests) == 20


async def test_equal_branches_get_the_same_replies_in_every_replay(tmp_path):
    first_wins = BestOf(agent(counting()), 5, judge=lambda _: 1)
    cache = Cache(tmp_path)
    scores = (await evaluate({"f": first_wins}, ROWS, scorer=number, cache=cache))["f"].scores
    for _ in range(5):
        again = await evaluate(
            {"f": first_wins}, ROWS, scorer=number, cache=Cache(tmp_path, "replay")
        )
        assert again["f"].scores == scores


async def test_two_models_of_one_name_do_not_answer_for_each_other(kept):
    flows = {text: agent(ScriptedModel(lambda _, text=text: text)) for text in "12"}
    for _ in range(2):
        found = await evaluate(flows, ROWS, scorer=number, **kept)
        assert [flow.mean for flow in found.values()] == [1, 2]


async def test_a_failure_is_not_shared_and_the_next_attempt_is_still_the_first_reply():
    model = ScriptedModel(
        [ScriptedReply(delay=0.01, error=ModelError("down")), "1", "2"], attempts=1
    )

    async def after_a(message):
        while not model.requests:
            await anyio.sleep(0)
        return message

    flows = {"a": Retry(agent(model), wait=0), "b": after_a >> agent(model)}
    found = await evaluate(flows, ROWS[:1], scorer=number)
    assert [(flow.mean, flow.failed) for flow in found.values()] == [(1, 0), (1, 0)]


async def test_the_budget_counts_what_is_paid():
    writer = agent(counting())
    flows = dict.fromkeys("abc", writer)
    found = await evaluate(flows, ROWS, scorer=number, budget=Budget(requests=4), concurrency=1)
    assert (found.rows, found.spent.requests, found["c"].usage.requests) == (4, 4, 4)


async def test_a_flows_own_budget_counts_what_it_would_pay_alone():
    writer = agent(counting())
    flows = {"free": asking(writer, 4), "tight": asking(writer, 4, budget=Budget(requests=2))}
    found = await evaluate(flows, ROWS, scorer=number, concurrency=1)
    assert drafts(found["tight"]) == [row[:2] for row in drafts(found["free"])]


@pytest.mark.steady_clock
async def test_a_shared_reply_is_as_slow_in_a_race_or_under_a_deadline():
    slow = agent(ScriptedModel([ScriptedReply("1", delay=0.4)], name="slow"))
    fast = agent(ScriptedModel([ScriptedReply("2", delay=0.02)], name="fast"))
    flows = {"slow": slow, "race": Race([slow, fast]), "timed": Timeout(slow, 0.02)}
    found = await evaluate(flows, ROWS[:1], scorer=number, concurrency=1)
    assert (found["slow"].mean, found["race"].mean, found["timed"].failed) == (1, 2, 1)


async def test_no_label_name_or_order_is_part_of_a_reply(tmp_path):
    model, cache = counting(), Cache(tmp_path)
    first = await evaluate({"v1": agent(model)}, ROWS, scorer=number, cache=cache)
    again = await evaluate({"v2": agent(model, name="new")}, ROWS[::-1], scorer=number, cache=cache)
    await run_rows(agent(model, name="batch"), ROWS, cache=cache)
    assert (len(model.requests), again.spent.requests, again["v2"].cost) == (4, 0, 0.04)
    assert again.compare("v2", first["v1"]).ties == 4


@pytest.mark.parametrize("stop_after", range(1, 12, 2))
async def test_an_interrupted_evaluation_pays_for_nothing_twice(kept, stop_after):
    scopes, turns = [], count(1)

    async def reply(_):
        if len(model.requests) == stop_after + 1:
            scopes[0].cancel()
            await anyio.sleep_forever()
        return str(next(turns))

    writer = agent(model := ScriptedModel(reply))
    flows = {"two": asking(writer, 2), "three": asking(writer, 3)}
    with anyio.CancelScope() as scope:
        scopes.append(scope)
        await evaluate(flows, ROWS, scorer=number, concurrency=1, **kept)
    # In the other order, so that a flow needs replies that only the other one's run has had.
    found = await evaluate(dict(reversed(flows.items())), ROWS, scorer=number, **kept)
    assert sorted(int(each) for row in drafts(found["three"]) for each in row) == [*range(1, 13)]
    assert drafts(found["two"]) == [row[:2] for row in drafts(found["three"])]
    assert found.spent.requests == 12 - stop_after


async def test_a_scorers_replies_are_shared_and_kept_too(kept):
    grader = ScriptedModel(lambda _: {"criterion_1": {"reasons": "", "passed": True}})
    scorer = Critic(model=grader, criteria=["It is right."])
    flows = dict.fromkeys("ab", agent(counting()))
    for paid in (8, 0):
        found = await evaluate(flows, ROWS, scorer=scorer, **kept)
        assert (found.spent.requests, found.scorer_usage.requests) == (paid, 4)
    if "store" in kept:
        assert [run.status for run in await kept["store"].runs()] == ["finished"] * 8


async def test_a_store_keeps_no_shared_copy_of_what_a_guard_withholds(empty_store_file):
    writer = agent(ScriptedModel(lambda _: "card 4111"))
    flow = Guard(writer, output=[lambda text: Verdict(True)])
    with SQLiteStore(empty_store_file) as store:
        await evaluate(flow, ROWS[:1], scorer=lambda *_: 1, store=store)
        [run] = await store.runs()
        [shared] = [row for row in await store.read(run.run_id) if "#reply" in row.key]
    assert "4111" not in shared.body


async def test_stages_share_their_replies_and_one_budget(kept):
    writer = agent(model := counting())
    flows = {"one": asking(writer, 1), "two": asking(writer, 2)}

    async def stages():
        options = {"budget": Budget(requests=8), **kept}
        with Evaluator(number, concurrency=1, options=options) as evaluator:
            await evaluator.load(ROWS)
            await evaluator.score({"one": flows["one"]}, [3, 1])
            found = await evaluator.score(flows, [3, 1, 2])
            aside = await evaluator.call(writer, "aside")
        assert list(found["two"].scores) == [3, 1, 2]
        return evaluator, (drafts(found["two"]), aside.output)

    (first, before), (again, after) = await stages(), await stages()
    assert (first.spent.requests, again.spent.requests, len(model.requests)) == (7, 0, 7)
    assert (first.spent_from_scratch, again.spent_from_scratch) == (first.spent, first.spent)
    assert before == after


async def test_a_cap_binds_one_stage_and_the_budget_all():
    flows = {"f": agent(model := counting())}
    with Evaluator(number, concurrency=1, options={"budget": Budget(requests=3)}) as evaluator:
        await evaluator.load(ROWS)
        assert (await evaluator.score(flows, cap=Budget(requests=1)))["f"].failed == 3
        assert (await evaluator.score(flows))["f"].failed == 1
    assert len(model.requests) == 3
