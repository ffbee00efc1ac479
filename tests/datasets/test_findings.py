import pytest

from loopwright import ConfigError, CycleFlow, LLMAgent, Result, Usage, current_cycle
from loopwright.datasets import evaluate
from loopwright.testing import ScriptedModel
from tests.support.one_loop import one_loop
from tests.support.trajectories import itself, script, scripted_loop

pytestmark = pytest.mark.anyio


def scoring(score, cost):
    async def flow(_):
        return Result(score, usage=Usage(1, 1, 0, 1, cost))

    return flow


@pytest.mark.parametrize("order", [("good", "bad"), ("bad", "good")])
@pytest.mark.parametrize(
    ("cost", "ending"),
    [
        (0.03, "good also spends 25% less."),
        (0.05, "The costs are not matched: good costs more, and has no loop to cap."),
    ],
)
async def test_a_winner_needs_a_caveat_only_if_it_costs_more(order, cost, ending):
    flows = {"good": scoring(1, cost), "bad": scoring(0, 0.04)}
    rows = [{"n": n} for n in range(10)]
    found = await evaluate({name: flows[name] for name in order}, rows, scorer=lambda x, _: x)
    assert ending in " ".join(str(found).split())


def passing(rows, cost):
    async def flow(number):
        return Result(int(number < rows), usage=Usage(1, 1, 0, 1, cost))

    return flow


ROWS = [{"n": n} for n in range(40)]


@pytest.mark.parametrize(
    ("passes", "opening"),
    [
        ((5, 40, 20), "b scores best, 100.0%, clearly above all 2 other flows."),
        ((5, 39, 40), "c scores best, 100.0%, but not clearly above b."),
        ((40, 5, 40), "a shares the best score, 100.0%, with c."),
    ],
)
async def test_the_findings_open_with_the_best_flow_and_a_ranking(passes, opening):
    flows = {name: passing(n, cost) for name, n, cost in zip("abc", passes, (1, 2, 4), strict=True)}
    found = await evaluate(flows, ROWS, scorer=itself)
    lines = str(found).splitlines()
    assert lines[0] == opening
    means = [found[line.split()[0]].mean for line in lines[4:7]]
    assert means == sorted(means, reverse=True)
    assert ("b spends 50% less than c" in str(found)) == (passes[1] == 39)


@one_loop
async def test_many_flows_get_few_sentences():
    found = await evaluate({f"f{n}": passing(n, 1) for n in range(30)}, ROWS, scorer=itself)
    assert len(str(found).split("\n\n")[-1].splitlines()) == 2


async def test_a_flow_with_no_observer_approves_nothing():
    flows = {"model": LLMAgent(model=ScriptedModel(lambda _: "0")), "plain": lambda _: 0}
    flows["unjudged"] = CycleFlow([lambda _: 0], cycles=2)
    found = await evaluate(flows, ROWS, scorer=itself)
    assert [(flow.false_approvals, flow.confusion) for flow in found.values()] == [(None, None)] * 3
    assert "approv" not in str(found)


async def test_a_stop_condition_is_not_called_an_observer():
    flow = CycleFlow([lambda _: 0], until=lambda _: True, cycles=2, name="f")
    found = await evaluate(flow, ROWS, scorer=itself)
    assert "The stop condition of f approved 40 rows" in str(found)


@pytest.mark.parametrize("others", [[], [script(0, 0, ratings=[0, None])] * 5])
async def test_an_observer_that_agrees_with_the_scorer_does_not_flatter(others):
    rows = [script(0, 1, ratings=[0, 1])] * 2 + [script(1, 1, ratings=[1, 1])] * 2 + others
    found = await evaluate(scripted_loop(2), rows, scorer=itself)
    assert "cannot tell" in str(found) and "flatter" not in str(found)


async def test_a_loop_that_runs_twice_has_no_scores_by_cycle():
    loop = CycleFlow([lambda _: current_cycle().number], cycles=3, name="loop")
    found = await evaluate({"f": loop >> loop}, ROWS, scorer=itself, loop="loop")
    assert (found["f"].mean, found["f"].by_cycle) == (3, ())
    assert "runs more than once in a row" in str(found)
    with pytest.raises(ConfigError, match="ran more than once"):
        found["f"].what_if(cycles=1)


async def test_a_draft_is_scored_as_a_hook_has_left_it():
    loop = CycleFlow([lambda _: current_cycle().number], cycles=3, name="loop")
    loop.hook(alter_message_after_cycle=lambda draft: draft * 10)
    found = await evaluate(loop, ROWS, scorer=itself)
    assert [cap.mean for cap in found["loop"].by_cycle] == [10, 20, 30]
