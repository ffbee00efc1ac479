import random

import anyio
import pytest

from loopwright import (
    Budget,
    CycleFlow,
    LoopwrightWarning,
    Result,
    SequentialFlow,
    Usage,
    Verdict,
    as_agent,
    current_cycle,
)
from loopwright.datasets import Cache, tune
from loopwright.models import UnavailableError
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
from tests.support.folders import here, make
from tests.support.one_loop import one_loop
from tests.support.tuned import World, is_right, model, rows, task_in

pytestmark = pytest.mark.anyio


async def tuned(world, count=60, **options):
    options = {"space": world.space, "goal": "cheapest", "scorer": is_right, **options}
    return await tune(world.flow, rows(count), message="task", **options)


def step(works, cost=0.01, seen=None):
    """Return a flow with no model, whose output is `works(task)`."""

    async def solve(text):
        if seen is not None:
            seen.append(task_in(text))
        return Result(works(task_in(text)), usage=Usage(requests=1, cost=cost))

    return solve


async def as_it_is(output, row):
    return output


async def race(baseline, count=60, **options):
    return await tune(baseline, rows(count), message="task", scorer=as_it_is, **options)


async def held_out(count=60, **options):
    """A rival that never loses runs on every row, and last on the held-out ones."""
    seen = []
    await race(step(lambda n: 0), count, rivals={"r": step(lambda n: 1, seen=seen)}, **options)
    return set(seen[count // 2 :])


@one_loop
async def test_the_cheapest_that_is_as_good_wins():
    world = World()
    tuning = await tuned(world, 120, tolerance=0.07)
    assert tuning.changes == {"cycles": 1, "writer.model": world.cheap}
    assert (tuning.name, tuning.verdict) == ("cycles=1, writer.model=cheap", "as good")
    assert tuning.flow.parameters()["cycles"] == 1
    assert tuning.interval[0] < tuning.score < tuning.interval[1]
    assert (tuning.comparison.ties, tuning.comparison.usage[0].cost) == (60, 1.2)
    assert [each.name for each in tuning.front] == ["cycles=1, writer.model=weak", tuning.name]
    first, *lines = str(tuning).splitlines()
    assert first.startswith("Use cycles=1, writer.model=cheap: it scores as well, for 1")
    assert lines[:2] == ["Change cycles from 3 to 1.", "Change writer.model from dear to cheap."]


async def test_no_request_is_made_twice_and_the_hopeless_leave_early():
    asked = []

    async def seen(text):
        asked.append(text)

    world = World(seen)
    tuning = await tuned(world, 120)
    assert len(asked) == len(set(asked)) == tuning.spent.requests
    cents = sum(len(m.requests) * c for m, c in zip(world.models, (10, 2, 1), strict=True))
    assert tuning.spent.cost == pytest.approx(cents / 100)
    weak = next(each for each in tuning.candidates if each.name == "writer.model=weak")
    assert weak.rows < 30
    assert weak.dropped == "scores too low"


@one_loop
async def test_best_seeks_the_highest_score_within_max_cost():
    rivals = {"fair": step(lambda n: n % 4 > 0, 0.02), "perfect": step(lambda n: 1, 0.5)}
    free = await race(step(lambda n: n % 4 == 1), rivals=rivals)
    capped = await race(step(lambda n: n % 4 == 1), rivals=rivals, max_cost=0.1)
    assert (free.name, free.verdict, free.changes) == ("perfect", "better", {})
    assert (capped.name, capped.verdict) == ("fair", "better")
    assert "for 2 times the cost" in str(capped)


@one_loop
async def test_the_baseline_stays_if_nothing_beats_it():
    tuning = await race(step(lambda n: 1), rivals={"poor": step(lambda n: n % 2)})
    assert (tuning.name, tuning.verdict, tuning.score) == ("baseline", "as good", 1)
    assert str(tuning).startswith("Keep the flow as it is")


async def test_a_scorers_failures_on_the_baseline_are_no_gain():
    def scorer(output, row):
        return float(output)

    baseline = step(lambda n: "one" if n % 2 else 1)
    rivals = {"same": step(lambda n: 1)}
    with pytest.warns(LoopwrightWarning):
        tuning = await tune(baseline, rows(60), message="task", scorer=scorer, rivals=rivals)
    assert (tuning.name, tuning.verdict, tuning.comparison.wins) == ("same", "cannot tell", 0)
    assert "where the scorer failed on the baseline's output" in str(tuning)


@one_loop
async def test_a_dearer_winner_that_is_only_as_good_is_not_recommended():
    hidden = await held_out()
    baseline = step(lambda n: n in hidden)
    tuning = await race(baseline, rivals={"dear": step(lambda n: 1, 0.03)}, tolerance=0.2)
    assert tuning.verdict == "as good"
    assert str(tuning).startswith('The search chose the rival "dear", for 3 times the cost, but')


@one_loop
async def test_a_winner_that_fails_on_fresh_rows_is_not_returned():
    hidden = await held_out()
    rivals = {"lucky": step(lambda n: n not in hidden)}
    tuning = await race(step(lambda n: n % 3 > 0), rivals=rivals)
    assert (tuning.winner.name, tuning.winner.score) == ("lucky", 1)
    assert (tuning.verdict, tuning.name, tuning.flow) == ("worse", "baseline", tuning.baseline.flow)
    assert tuning.score == sum(n % 3 > 0 for n in hidden) / 30 == -tuning.comparison.difference


@one_loop
async def test_too_few_rows_to_tell_says_how_many_would():
    tuning = await tuned(World(), 40, tolerance=0.1)
    assert tuning.verdict == "cannot tell"
    assert f"about {tuning.rows_needed:,} rows would tell" in str(tuning)
    assert (await tuned(World(), tuning.rows_needed, tolerance=0.1)).verdict == "as good"


@one_loop
async def test_the_seed_decides_the_split_and_the_order_of_rows_does_not():
    assert await held_out(20) == await held_out(20) != await held_out(20, seed=1)
    world, shuffled = World(), random.Random(0).sample(rows(30), 30)
    options = {"space": world.space, "goal": "cheapest", "scorer": is_right}
    assert str(await tune(world.flow, shuffled, message="task", **options)) == str(
        await tuned(world, 30)
    )


@pytest.mark.parametrize("key", ["id", "ID"])
@one_loop
async def test_duplicates_stay_on_one_side_and_count_once(key):
    seen = []

    async def rival(row):
        seen.append(int(row["task"].split()[1]))
        return 1

    spellings = ["task {}", "task {}", "Task  {} "]
    data = [{"task": each.format(n)} for n in range(20) for each in spellings]
    data = [{"id": number, **row} for number, row in enumerate(data)]
    tuning = await tune(lambda _: 0, data, key=key, scorer=as_it_is, rivals={"rival": rival})
    assert len(seen) == 60
    assert set(seen[:30]).isdisjoint(seen[30:])
    assert tuning.comparison.wins == 10
    assert "40 rows repeated another's message" in str(tuning)


@one_loop
async def test_with_no_space_the_stop_rules_are_tried_without_a_run():
    runs = []

    async def draft(_):
        runs.append(current_cycle().task)
        return Result(min(current_cycle().number, 2), usage=Usage(requests=1, cost=0.01))

    loop = CycleFlow([draft], observer=lambda n: Verdict(False, "More.", n), cycles=6)
    tuning = await race(loop, goal="cheapest")
    assert tuning.changes == {"cycles": 2}
    assert len(tuning.candidates) > 20
    assert len(runs) == 60 * 6 + 30 * 2  # the baseline, and the winner's final test


@one_loop
async def test_the_stop_rules_of_an_inner_loop_share_its_replies():
    world = World()
    flow = world.flow >> str.strip
    tuning = await tune(flow, rows(40), message="task", scorer=is_right, goal="cheapest")
    assert tuning.changes == {"solve.cycles": 1}
    assert len(world.requests) == sum(1 + 2 * (random.Random(n).random() >= 0.8) for n in range(40))


@one_loop
async def test_a_large_space_is_sampled_evenly():
    world = World()
    space = {"cycles": range(1, 7), "writer.settings.seed": range(100), "patience": [1, 2, 3]}
    first, again = [await tuned(world, 10, space=space, max_candidates=12) for _ in range(2)]
    cycles = sorted(each.flow.parameters()["cycles"] for each in first.candidates[1:])
    assert cycles == sorted([*range(1, 7)] * 2)
    assert [each.name for each in first.candidates] == [each.name for each in again.candidates]
    assert "1,800 combinations" in str(first)


async def test_a_candidate_that_crashes_loses_even_if_it_scores_best():
    searched = min(set(range(60)) - await held_out())
    rivals = {"brittle": step(lambda n: 1 + 0 / (n - searched)), "sound": step(lambda n: n % 2)}
    with pytest.warns(LoopwrightWarning, match="1 candidate crashed.*brittle.*ZeroDivisionError"):
        tuning = await race(step(lambda n: 0), rivals=rivals)
    assert tuning.name == "sound"
    assert "ZeroDivisionError" in tuning.candidates[1].error


async def test_a_crash_in_the_final_test_keeps_the_baseline():
    hidden = min(await held_out())
    with pytest.warns(LoopwrightWarning, match="final test"):
        tuning = await race(step(lambda n: 0), rivals={"r": step(lambda n: 1 + 0 / (n - hidden))})
    assert (tuning.verdict, tuning.name) == ("worse", "baseline")
    assert "crashed on fresh rows" in str(tuning)


async def test_a_providers_outage_costs_only_its_row():
    searched = min(set(range(60)) - await held_out())

    def works(task):
        if task == searched:
            raise UnavailableError("Overloaded.")
        return 1

    assert (await race(step(lambda n: 0), rivals={"r": step(works)})).name == "r"


@pytest.mark.parametrize("budget", [Budget(requests=230), Budget(usd=0.25), Budget(tokens=2900)])
@one_loop
async def test_the_budget_keeps_enough_back_for_the_whole_test(budget):
    rivals = {f"r{k}": step(lambda n, k=k: (n + k) % 5 > 0, 0.001) for k in range(30)}

    def counted(solve):
        async def run(text):
            return Result((await solve(text)).output, usage=Usage(12, requests=1, cost=0.001))

        return run

    rivals = {name: counted(each) for name, each in rivals.items()}
    tuning = await race(counted(step(lambda n: n % 5 == 0)), 100, rivals=rivals, budget=budget)
    found = tuning.comparison
    assert (found.wins + found.losses + found.ties, tuning.verdict) == (50, "better")
    assert tuning.spent.requests <= 250
    assert "The budget cut the search short" in str(tuning)


@pytest.mark.parametrize(
    ("where", "account"), [("round it", None), ("round it", "acme"), ("its own", "acme")]
)
@one_loop
async def test_a_shared_budget_keeps_enough_back_also_after_a_resume(tmp_path, where, account):
    budget = Budget(requests=360, account=account)
    earlier = as_agent(lambda _: Result("", usage=Usage(requests=100)), name="earlier")
    expected = await tuned(World(), budget=Budget(requests=260))

    async def interrupt(_):
        if len(world.requests) == 70:
            scope.cancel()

    async def job(_):
        await earlier.call("")
        found.append(await tuned(world, store=store))

    found = []
    world = World(interrupt)
    async with SQLiteStore(tmp_path / "runs.db") as store:
        options = {"budget": budget, "store": store}
        for _ in range(2):
            with anyio.CancelScope() as scope:
                if account is None:
                    await as_agent(job).call("", budget=budget)
                elif where == "round it":
                    await as_agent(job).call("", run_id="job", **options)
                else:
                    await earlier.call("", run_id="earlier", **options)
                    found.append(await tuned(world, **options))
    [tuning] = found
    assert tuning.name != "baseline" and "cut the search short" in str(tuning)
    assert (tuning.name, tuning.comparison) == (expected.name, expected.comparison)
    assert list(map(repr, tuning.candidates)) == list(map(repr, expected.candidates))


@one_loop
async def test_the_search_gives_way_to_what_other_work_spends_meanwhile():
    rivals = {f"r{k}": step(lambda n, k=k: (n + k) % 5 > 0) for k in range(30)}
    other = as_agent(lambda _: Result("", usage=Usage(requests=100)))
    seen = []

    async def spend_later():
        while not seen:
            await anyio.lowlevel.checkpoint()
        await other.call("")

    async def job(_):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(spend_later)
            return await race(step(lambda n: n % 5 == 0, seen=seen), 100, rivals=rivals)

    found = (await as_agent(job).call("", budget=Budget(requests=330))).output.comparison
    assert found.wins + found.losses + found.ties == 50


@pytest.mark.parametrize("steps", [1, 10])
async def test_a_budget_that_ends_in_the_test_shortens_it(steps):
    hidden = await held_out()

    async def part(text):
        await anyio.lowlevel.checkpoint()
        cost = 0.1 if task_in(text) in hidden else 0.01
        return Result(text, usage=Usage(requests=1, cost=cost / steps))

    baseline = SequentialFlow([*[as_agent(part)] * steps, step(lambda n: 0, cost=0)])
    with pytest.warns(LoopwrightWarning, match="budget ran out in the final test"):
        tuning = await race(baseline, rivals={"r": step(lambda n: 1)}, budget=Budget(usd=2.03))
    # The search takes $0.60, and each row $0.11. A run that was cut short is no failure.
    assert (tuning.comparison.wins, tuning.comparison.ties) == (13, 0)


@one_loop
async def test_a_dear_rival_does_not_spend_what_is_kept_for_the_test():
    async def dear(text):
        await anyio.sleep(0.01)  # no budget can stop the runs that have begun
        return Result(1, usage=Usage(requests=1, cost=0.25))

    tuning = await race(step(lambda n: 0), rivals={"dear": dear}, budget=Budget(usd=2))
    assert (tuning.name, tuning.comparison.ties) == ("baseline", 30)
    assert tuning.spent.cost <= 2


@pytest.mark.parametrize("keeper", ["store", "cache"])
@pytest.mark.parametrize("budget", [None, Budget(requests=190)])
@one_loop
async def test_a_second_tuning_pays_nothing_and_decides_alike(keeper, budget, tmp_path):
    async with SQLiteStore(tmp_path / "runs.db") as store:
        options = {"store": store} if keeper == "store" else {"cache": Cache(tmp_path)}
        first = await tuned(World(), budget=budget, **options)
        again = await tuned(world := World(), budget=budget, **options)
    assert (world.requests, again.spent.requests) == ([], 0)
    assert list(map(repr, again.candidates)) == list(map(repr, first.candidates))
    assert (again.name, again.comparison) == (first.name, first.comparison)
    total = f"In all, the tuning took {first.spent.requests:,} requests"
    assert total in str(first) and total in str(again)
    assert "of the replies already" in str(again) and "already" not in str(first)


@one_loop
async def test_repeats_are_averaged_within_a_row():
    tuning = await tuned(World(), 20, repeats=2)
    assert (tuning.comparison.ties, tuning.comparison.usage[0].requests) == (10, 20)


@one_loop
async def test_best_needs_no_prices():
    world = World()
    world.flow = world.loop(model("unpriced", 0.3, 0))
    tuning = await tuned(world, goal="best", space={"writer.model": [model("able", 1, 0)]})
    assert tuning.verdict == "better"
    assert "requests" in str(tuning).splitlines()[0]


async def test_it_can_be_cancelled():
    world = World(lambda _: anyio.sleep_forever())
    with anyio.move_on_after(0.05) as scope:
        await tuned(world)
    assert scope.cancelled_caught


@one_loop
async def test_the_saved_file_gives_the_tuned_flow(tmp_path):
    world = World()
    tuning = await tuned(world, 20, space={"cycles": [1, 2], "writer.system_prompt": ["Add.\n'''"]})
    tuning.save(tmp_path / "flow.toml")
    assert len(tuning.changes) == 2
    assert world.flow.replace(tmp_path / "flow.toml").parameters() == tuning.flow.parameters()


@one_loop
async def test_a_file_that_cannot_give_the_tuned_flow_says_so(tmp_path):
    able = ScriptedModel(lambda r: f"right {task_in(r.messages[-1].text)}", price=(1, 1))
    tuning = await tuned(World(), 20, space={"writer.model": [able]})
    with pytest.warns(LoopwrightWarning, match="does not give the tuned flow.*writer.model"):
        tuning.save(tmp_path / "flow.toml")


@one_loop
async def test_a_baseline_over_max_cost_is_not_kept_in_silence():
    tuning = await race(step(lambda n: 1, 1), rivals={"poor": step(lambda n: 0)}, max_cost=0.1)
    assert (tuning.winner.name, tuning.name) == ("poor", "baseline")
    assert "$1.00 is over max_cost, $0.100" in str(tuning)


async def test_a_scorer_that_fails_on_the_first_row_alone_is_not_refused():
    calls = []

    async def scorer(output, row):
        calls.append(row)
        return output / (len(calls) > 1)

    rivals = {"r": step(lambda n: 1)}
    tuning = await tune(step(lambda n: 0), rows(20), message="task", scorer=scorer, rivals=rivals)
    assert tuning.name == "r"


@pytest.mark.steady_clock
async def test_the_search_leaves_half_of_the_seconds_for_the_test():
    async def slow(text):
        await anyio.sleep(0.05)
        return 1

    rivals = {f"r{n}": slow for n in range(40)}
    options = {"rivals": rivals, "budget": Budget(seconds=1), "concurrency": 32}
    tuning = await race(step(lambda n: 0), **options)
    assert tuning.comparison.wins == 30
    assert "The budget cut the search short" in str(tuning)


@one_loop
async def test_rows_with_one_message_and_their_own_folders_are_different_rows(tmp_path):
    folders = make(tmp_path, {f"{n}/code": str(n) for n in range(10)})

    async def mend(_):
        make(here(), {"code": "mended"})

    tuning = await tune(
        step(lambda n: 0),
        [{"task": "task 1.", "folder": str(n)} for n in range(10)],
        message="task",
        scorer=lambda *_: (here() / "code").read_text() == "mended",
        rivals={"mend": mend},
        workspace=lambda row: folders / row["folder"],
    )
    assert (tuning.name, tuning.comparison.wins) == ("mend", 5)
    assert (folders / "3/code").read_text() == "3"
