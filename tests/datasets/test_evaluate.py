import random
from itertools import count

import anyio
import pytest

from loopwright import (
    Budget,
    BudgetExceeded,
    Cache,
    CacheMissError,
    ConfigError,
    CycleFlow,
    Flow,
    LLMAgent,
    LoopwrightWarning,
    Result,
    Retry,
    SequentialFlow,
    Usage,
    Verdict,
    current_cycle,
)
from loopwright.datasets import evaluate, run_rows, scoring
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
from tests.support.trajectories import CALL, itself, script, scripted_loop

pytestmark = [pytest.mark.anyio, pytest.mark.steady_clock]

ROWS = [
    script(1, 1, 1, approved=1, ratings=[0.9, 0, 0]),
    script(0, 1, 1, approved=2, ratings=[0.1, 0.9, 0]),
    script(1, 0, 0, ratings=[0.5, 0.3, 0.4]),
    script(0, 0, 0, approved=3, ratings=[0.1, 0.3, 1.0]),
]


def spending(cost, output=1):
    async def flat(_):
        return Result(output, usage=Usage(1, 1, 0, 1, cost))

    return flat


async def test_each_cap_has_its_score_its_cost_and_the_rows_that_moved():
    loop = (await evaluate(scripted_loop(3), ROWS, scorer=itself))["loop"]
    assert (loop.mean, loop.cost, loop.usage.requests) == (0.5, 0.18, 18)
    assert (loop.scores, loop.failed, loop.false_approvals) == ({1: 1, 2: 1, 3: 0, 4: 0}, 0, 1)
    assert loop.interval == pytest.approx((0.15, 0.85), abs=1e-3)
    figures = [(c.number, c.mean, c.cost, c.improved, c.worsened) for c in loop.by_cycle]
    assert figures == [(1, 0.5, 0.08, 0, 0), (2, 0.5, 0.14, 1, 1), (3, 0.5, 0.18, 0, 0)]
    assert [cap.observer_mean for cap in loop.by_cycle] == pytest.approx([0.4, 0.6, 0.8])
    best = loop.what_if(returns="best", patience=1)
    assert (best.mean, best.cost) == (0.75, 0.16)


@pytest.mark.filterwarnings("ignore::loopwright.LoopwrightWarning")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("seed", range(12))
async def test_what_if_equals_a_real_run_under_that_rule(seed):
    chance = random.Random(seed)

    uses_best = seed % 3 == 1 or seed >= 6  # which needs a score from the first cycle on

    def row():
        ratings = chance.choice([[None], [1, 2, 3], [None, 1, 2, 3]])
        verdicts = [(chance.random() < 0.1, chance.choice(ratings)) for _ in range(6)]
        if uses_best:
            verdicts[0] = (verdicts[0][0], chance.choice([1, 2, 3]))
        parts = {"drafts": chance.choices(range(3), k=6), "verdicts": verdicts}
        if chance.random() < 0.3:
            parts[chance.choice(list(parts))][chance.randrange(6)] = "error"
        return parts

    async def scorer(output, row):
        return 0.5 if output == "Try again." else output

    rows = [row() for _ in range(25)]
    own = {
        "returns": ["steps", "best", "observer"][seed % 3],
        "revise": chance.choice(["latest", "best"]) if uses_best else "latest",
        "errors": ["raise", "stop"][seed % 2],
        "patience": chance.choice([None, 3]),
        "budget": chance.choice([None, None, Budget(requests=7)]),
    }
    options = {"scorer": scorer, "failure_score": -1}
    recorded = (await evaluate(scripted_loop(6, **own), rows, **options))["loop"]
    assert (recorded.by_cycle[-1].mean, recorded.by_cycle[-1].cost) == (
        recorded.mean,
        recorded.cost,
    )
    for _ in range(8):
        returns = ["steps", "best"] if uses_best else ["steps"]
        choices = {"cycles": range(1, 7), "patience": [1, 2, 3], "returns": returns}
        rule = {
            name: chance.choice(each) for name, each in choices.items() if chance.random() < 0.6
        }
        real = (await evaluate(scripted_loop(**{"cycles": 6} | own | rule), rows, **options))[
            "loop"
        ]
        guess = recorded.what_if(**rule)
        assert (guess.scores, guess.usage) == (tuple(real.scores.values()), real.usage), rule


async def test_a_looser_rule_is_refused():
    flows = {"capped": scripted_loop(2), "patient": scripted_loop(3, patience=1), "flat": len}
    evaluation = await evaluate(flows, ROWS, scorer=itself)
    with pytest.raises(ConfigError, match="ran with cycles=2"):
        evaluation["capped"].what_if(cycles=3)
    with pytest.raises(ConfigError, match="ran with patience=1"):
        evaluation["patient"].what_if(patience=2)
    with pytest.raises(ConfigError, match="No drafts of 'flat'"):
        evaluation["flat"].what_if(cycles=1)


# How many of 134 ALFWorld tasks were solved by each trial, in the logs of Shinn et al.,
# "Reflexion" (github.com/noahshinn/reflexion).
RETRYING = [84, 94, 97, 98, 100, 101, 101]
REFLECTING = [84, 103, 111, 113, 117, 118, 123, 126, 128, 129, 130, 130, 131, 133, 134]


def solving(column, cycles):
    async def attempt(_):
        return int(current_cycle().number == current_cycle().task[column])

    async def judge(solved):
        return Verdict(bool(solved), score=solved)

    return CycleFlow([attempt], observer=judge, cycles=cycles)


async def test_the_figures_of_a_published_loop():
    def trials(solved):
        return [next((n for n, k in enumerate(solved, 1) if task < k), None) for task in range(134)]

    retrying, reflecting = trials(RETRYING), trials(REFLECTING)
    retrying[100], retrying[133] = None, retrying[100]  # the one task that only retrying solved
    rows = [{"retry": a, "reflect": b} for a, b in zip(retrying, reflecting, strict=True)]
    flows = {"reflect": solving("reflect", 15), "retry": solving("retry", 7)}
    evaluation = await evaluate(flows, rows, scorer=itself)
    assert [round(cap.mean * 134) for cap in evaluation["retry"].by_cycle] == RETRYING
    assert [round(cap.mean * 134) for cap in evaluation["reflect"].by_cycle] == REFLECTING
    paired = evaluation.compare("reflect", "retry", cycles=7)
    assert (paired.wins, paired.losses, paired.ties) == (23, 1, 110)
    assert (f"{paired.p_value:.1e}", paired.difference) == ("3.0e-06", pytest.approx(22 / 134))
    assert round(evaluation["reflect"].what_if(patience=3).mean * 134) == 113


async def test_a_draft_is_compared_only_with_those_of_its_hash(monkeypatch):
    compared, scored, numbers = [], [], count()
    monkeypatch.setattr(scoring, "is_unchanged", lambda a, b: compared.append(a) or a == b)
    flow = CycleFlow([lambda _: {"n": next(numbers) % 10}], cycles=20)
    await evaluate(flow, [{"q": "a"}], scorer=lambda draft, _: scored.append(draft) or 1)
    assert (len(scored), len(compared)) == (10, 11)


async def test_equal_cost_caps_the_dearer_loop():
    flows = {"loop": scripted_loop(3), "wide": spending(0.04), "cheap": spending(0.01)}
    evaluation = await evaluate(flows | {"dear": spending(1)}, ROWS, scorer=itself)
    found = evaluation.compare("wide", "loop", equal_cost=True)
    assert (found.cycles, [usage.cost for usage in found.usage]) == ((None, 2), [0.16, 0.14])
    assert (found.difference, found.wins, found.ties) == (0.5, 2, 2)
    assert evaluation.compare("loop", "wide").cycles == (None, None)
    with pytest.raises(ConfigError, match="even one cycle of loop costs more"):
        evaluation.compare("loop", "cheap", equal_cost=True)
    with pytest.raises(ConfigError, match="dear costs more, and has no loop"):
        evaluation.compare("loop", "dear", equal_cost=True)
    with pytest.raises(ConfigError, match="Did you mean 'wide'"):
        evaluation.compare("loop", "wid")


async def test_with_no_price_equal_cost_counts_tokens():
    async def unpriced(_):
        return Result(1, usage=Usage(30, 0, 0, 1))

    evaluation = await evaluate({"loop": scripted_loop(3), "b": unpriced}, ROWS, scorer=itself)
    assert evaluation["b"].cost is None
    assert evaluation.compare("loop", "b", equal_cost=True).cycles == (1, None)


async def test_repeats_are_averaged_within_a_row_first():
    turns = count()

    async def alternate(_):
        return next(turns) % 2

    rows = [{"n": n} for n in range(10)]
    flow = (await evaluate(alternate, rows, scorer=itself, repeats=2, concurrency=1))["alternate"]
    assert (set(flow.scores.values()), len(flow.scores), next(turns)) == ({0.5}, 10, 20)


async def test_a_failed_row_is_counted_and_said_aloud():
    rows = [script(1, approved=1), script(1, "error", ratings=[5, 5]), script("x", approved=1)]
    with (
        pytest.warns(LoopwrightWarning, match="error on 2 of 3 rows"),
        pytest.warns(LoopwrightWarning, match="scorer failed on .* 1 of 3 rows"),
    ):
        loop = (await evaluate(scripted_loop(2), rows, scorer=itself, failure_score=-1))["loop"]
    assert (loop.scores, loop.failed, loop.false_approvals) == ({1: 1, 2: -1, 3: -1}, 2, 0)
    assert "ValueError" in loop.errors[3] and "(in scorer)" in loop.errors[3]
    assert [cap.scores for cap in loop.by_cycle] == [(1, 1, -1), (1, -1, -1)]
    assert [cap.observer_mean for cap in loop.by_cycle] == [5, None]


@pytest.mark.parametrize(
    ("scorer", "cause"),
    [(lambda output, row: row["answr"], "KeyError: 'answr'"), (lambda *_: None, "returned None")],
)
@pytest.mark.parametrize("size", [3, 1000])
@pytest.mark.either_loop
async def test_a_scorer_that_never_works_ends_it_early(scorer, cause, size):
    ran = []
    with pytest.raises(ConfigError, match=f"failed on every output.*{cause}"):
        await evaluate(ran.append, [{"n": n} for n in range(size)], scorer=scorer)
    assert len(ran) < 60


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scorer": lambda output: 1}, "two arguments"),
        ({"loop": "lop"}, "Did you mean 'loop'"),
        ({"repeats": 0}, "repeats must be"),
        ({"rows": []}, "no rows"),
        ({"flows": [len]}, "flows by name"),
    ],
)
async def test_a_mistake_is_refused(options, cause):
    with pytest.raises(ConfigError, match=cause):
        await evaluate(**{"flows": scripted_loop(1), "rows": ROWS, "scorer": itself} | options)


@pytest.mark.parametrize("plain", [False, True])
async def test_the_scorers_cost_is_kept_apart_and_equal_drafts_are_scored_once(plain):
    model = ScriptedModel(lambda _: Verdict(True, score=0.25), price=(1, 1))
    judge = LLMAgent(name="judge", model=model, output_type=Verdict)
    ask = judge.call_sync if plain else judge.call
    evaluation = await evaluate(scripted_loop(3), ROWS, scorer=lambda out, row: ask(str(out)))
    assert (evaluation["loop"].mean, evaluation["loop"].usage.requests) == (0.25, 18)
    assert evaluation.scorer_usage.requests == 6
    assert {len(request.messages) for request in model.requests} == {1}
    assert evaluation["loop"].false_approvals == 0  # a verdict passes or fails, whatever its score


async def test_a_loop_inside_a_flow_is_named():
    async def publish(draft):
        return Result(f"{draft} published", usage=CALL)

    flows = {
        "whole": SequentialFlow([scripted_loop(3), publish], keep_going=True),
        "b": Retry(scripted_loop(2, "b")),
    }
    unnamed = await evaluate(flows, ROWS, scorer=itself)
    assert [len(flow.by_cycle) for flow in unnamed.values()] == [0, 2]
    whole = (await evaluate(flows, ROWS, scorer=itself, loop="loop"))["whole"]
    assert [cap.cost for cap in whole.by_cycle] == [0.12, 0.18, 0.22]
    assert (whole.what_if(returns="best").mean, whole.false_approvals) == (0.75, 1)


async def test_every_draft_counts_though_it_is_changed_in_place_or_the_loop_is_long():
    async def grow(items):
        items.append(1)
        return items

    flow = CycleFlow([grow], cycles=160)
    loop = (await evaluate(flow, [{"a": []}], message="a", scorer=lambda out, _: len(out)))["cycle"]
    assert [cap.mean for cap in loop.by_cycle] == list(range(1, 161))
    with pytest.raises(ConfigError, match="needs scores"):
        loop.what_if(returns="best")


async def test_a_loop_of_your_own_has_the_figures_of_ours():
    class Own(Flow):
        async def orchestrate(self, context, message):
            writer, judge = self.parts
            rounds = context.rounds("round", 3)
            for each in rounds:
                draft = await each.step(writer, message)
                await each.judge(judge, draft.output)
                if rounds.stop_reason():
                    break
            return rounds.finish()

    built_in = scripted_loop(3)
    flows = {"ours": built_in, "own": Own(built_in.parts), "inside": Own(built_in.parts) >> abs}
    ours, own, inside = (await evaluate(flows, ROWS, scorer=itself, loop="Own")).values()
    assert len(own.by_cycle) == len(inside.by_cycle) == 3
    assert own.by_cycle == ours.by_cycle
    assert own.what_if(returns="best", patience=1) == ours.what_if(returns="best", patience=1)


@pytest.fixture
def model():
    turns = count()
    return ScriptedModel(lambda _: str(next(turns)), price=(1000, 1000))


@pytest.mark.parametrize("kept_in", ["cache", "store"])
async def test_a_second_evaluation_pays_nothing_and_shows_the_same(model, tmp_path, kept_in):
    flow = CycleFlow([LLMAgent(model=model)], cycles=2, name="loop")
    rows = [{"q": "a"}, {"q": "a"}, {"q": "b"}]
    with SQLiteStore(tmp_path / "runs.db") as store:
        options = {kept_in: {"cache": Cache(tmp_path / "cache"), "store": store}[kept_in]}
        await run_rows(flow, rows, **options)
        first = (await evaluate(flow, rows, scorer=itself, repeats=2, **options))["loop"]
        assert len(model.requests) == 12
        again = await evaluate(flow, rows, scorer=itself, repeats=2, **options)
        other = await evaluate(flow, rows, scorer=lambda *_: 0.5, repeats=2, **options)
    assert (len(model.requests), first.usage.requests, other["loop"].mean) == (12, 12, 0.5)
    assert again["loop"].by_cycle == first.by_cycle


async def test_a_miss_in_a_cache_that_only_replays_is_an_error(model, tmp_path):
    with pytest.raises(CacheMissError):
        cache = Cache(tmp_path, mode="replay")
        await evaluate(LLMAgent(model=model), [{"q": "a"}], scorer=itself, cache=cache)


async def test_rows_that_the_budget_cut_short_are_left_out_for_every_flow(model):
    flows = {name: LLMAgent(system_prompt=name, model=model) for name in "ab"}
    rows, budget = [{"q": str(n)} for n in range(5)], Budget(requests=7)
    with pytest.warns(LoopwrightWarning, match="budget cut 2 rows short"):
        found = await evaluate(flows, rows, scorer=lambda *_: 1, budget=budget, concurrency=1)
    assert ([flow.mean for flow in found.values()], len(model.requests)) == ([1, 1], 7)
    assert (found.rows, found.unfinished, found.spent.requests) == (3, (4, 5), 7)
    with pytest.raises(BudgetExceeded, match="before any row was scored"):
        await evaluate(flows, rows, scorer=lambda *_: 1, budget=Budget(requests=1))


async def test_rows_that_were_scored_in_time_are_kept():
    async def slow(number):
        return 1 if number < 2 else await anyio.sleep_forever()

    rows, budget = [{"n": n} for n in range(5)], Budget(seconds=0.3)
    with pytest.warns(LoopwrightWarning, match="budget cut 3 rows"):
        found = await evaluate(slow, rows, scorer=itself, budget=budget, concurrency=2)
    assert (found["slow"].scores, found.unfinished) == ({1: 1, 2: 1}, (3, 4, 5))
