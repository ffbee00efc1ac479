import os
import re
import sys

import anyio
import pytest

from loopwright import Budget, ConfigError, CycleFlow, LoopwrightWarning, Writer
from loopwright.datasets import Cache, Rewrite, tune
from loopwright.models import AuthenticationError
from loopwright.stores import SQLiteStore
from tests.support.one_loop import one_loop
from tests.support.tuned import HINT, World, adviser, critic, is_right, rows, task_in

pytestmark = pytest.mark.anyio
PROMPT = "writer.system_prompt"


async def rewritten(world, rewrite, data=None, space=(), **options):
    space = {**dict(space), PROMPT: rewrite}
    return await tune(
        world.flow, data or rows(30), message="task", scorer=is_right, space=space, **options
    )


def weak_world(seen=None):
    world = World(seen)
    world.flow = world.loop(world.weak)
    return world


async def test_a_prompt_is_mended_from_failed_rows_and_the_critics_feedback(
    capfd, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    world, model = weak_world(), adviser()
    tuning = await rewritten(world, Rewrite(model, instructions="Stay {polite}."))
    assert (tuning.changes, tuning.verdict) == ({PROMPT: f"Add up. {HINT}"}, "better")
    assert tuning.name == f"{PROMPT}=rewrite 1"
    request = model.requests[0].messages[-1].text
    assert all(each in request for each in ("Add up.", "wrong!", "sum is off", "Stay {polite}."))
    assert "right" not in request  # neither a row that passed, nor a column that was not named
    assert tuning.spent.requests == len(world.requests) + len(model.requests)
    assert (tuple(capfd.readouterr()), os.listdir()) == (("", ""), [])


@one_loop
async def test_a_named_column_is_shown():
    model = adviser()
    await rewritten(weak_world(), Rewrite(model, columns=["answer"]))
    request = model.requests[0].messages[-1].text
    assert f"right {task_in(request)}" in request


@one_loop
async def test_to_save_money_the_prompt_is_written_for_the_model_that_fell_short():
    world = World()
    space = {"writer.model": [world.weak]}
    tuning = await rewritten(world, Rewrite(adviser()), space=space, goal="cheapest")
    assert tuning.changes == {"writer.model": world.weak, PROMPT: f"Add up. {HINT}"}


@one_loop
async def test_neither_the_search_nor_rewrite_sees_a_held_out_row():
    async def watched(data):
        """Return the tuning, and all that any model was sent, in order."""
        log = []

        async def seen(text):
            log.append(text)

        def advise(request):
            log.append(request.messages[-1].text)
            return f"Add up. {HINT} {len(log)}"

        world = weak_world(seen)
        rewrite = Rewrite(adviser(advise), columns=["answer"])
        return await rewritten(world, rewrite, data, {"cycles": [1, 2]}, concurrency=1), log

    tuning, log = await watched(rows(40))
    tasks = [set(map(int, re.findall(r"task (\d+)\.", each))) for each in log]
    in_order = list(dict.fromkeys(task for each in tasks for task in sorted(each)))
    hidden = set(in_order[20:])
    begins = next(number for number, each in enumerate(tasks) if each & hidden)
    assert len(hidden) == 20 == tuning.comparison.wins + tuning.comparison.ties
    # Once the first of them has been seen, only the baseline and the winner run, on them alone.
    assert all(each <= hidden for each in tasks[begins:])
    prompts = {each.partition(" task")[0].partition(" <")[0] for each in log[begins:]}
    assert (
        len({re.match(r"weak Add up\.( Carry the one\. \d+)?", each)[0] for each in prompts}) == 2
    )
    assert any("better text" in each for each in log[:begins])

    # Other answers to those rows change the verdict's figures, and nothing before it.
    spoilt = [row | {"answer": "?"} if n in hidden else row for n, row in enumerate(rows(40))]
    other, other_log = await watched(spoilt)
    assert other_log[:begins] == log[:begins]
    assert list(map(repr, other.candidates)) == list(map(repr, tuning.candidates))
    assert (tuning.score, other.score) == (1, 0)


@one_loop
async def test_tries_is_a_hard_limit():
    model = adviser("Try harder.")
    tuning = await rewritten(weak_world(), Rewrite(model, tries=3))
    assert (len(model.requests), tuning.name) == (3, "baseline")
    assert "none of its texts did better" in str(tuning)


@one_loop
async def test_two_texts_have_a_model_each():
    first, second = adviser("Try harder."), adviser("Revise.")
    space = {"writer.revise_prompt": Rewrite(second, tries=1)}
    await rewritten(weak_world(), Rewrite(first, tries=2), space=space)
    assert (len(first.requests), len(second.requests)) == (2, 1)
    assert "writer.revise_prompt" in second.requests[0].messages[-1].text


@one_loop
async def test_a_text_that_the_constructor_refuses_is_passed_over():
    class Terse(Writer):
        def __init__(self, model, system_prompt: str):
            if len(system_prompt) > 25:
                raise ValueError("Too long.")
            super().__init__(model=model, system_prompt=system_prompt, name="writer")

    world, replies = World(), iter([HINT * 3, "", HINT])
    world.flow = CycleFlow([Terse(world.weak, "Add up.")], observer=critic)
    tuning = await rewritten(
        world, Rewrite(adviser(lambda _: f"```\n{next(replies)}\n```"), tries=3)
    )
    assert tuning.changes == {PROMPT: HINT}


async def test_a_failing_model_is_asked_once_and_the_race_is_kept():
    world, model = weak_world(), adviser(lambda _: AuthenticationError("No key."))
    with pytest.warns(LoopwrightWarning, match="Rewrite stopped.*No key"):
        tuning = await rewritten(world, Rewrite(model), space={"writer.model": [world.cheap]})
    assert (len(model.requests), tuning.name) == (1, "writer.model=cheap")


async def test_the_budget_binds_gepa_and_leaves_the_test_whole():
    world, model = weak_world(), adviser(lambda request: f"Try harder {len(model.requests)}.")
    tuning = await rewritten(
        world, Rewrite(model, tries=500), rows(80), budget=Budget(requests=450)
    )
    assert len(world.requests) + len(model.requests) <= 450
    assert model.requests
    assert tuning.comparison.ties == 40
    assert "used its share of the budget" in str(tuning)


@pytest.mark.parametrize("keeper", ["store", "cache"])
async def test_a_second_tuning_asks_for_no_text_again(keeper, tmp_path):
    async with SQLiteStore(tmp_path / "runs.db") as store:
        options = {"store": store} if keeper == "store" else {"cache": Cache(tmp_path)}
        first = await rewritten(weak_world(), Rewrite(adviser()), **options)
        again = await rewritten(weak_world(), Rewrite(adviser()), **options)
    assert (again.changes, again.spent.requests) == (first.changes, 0)
    assert first.changes


async def test_a_cancellation_ends_the_rewriting():
    async def stall(request):
        scope.cancel()
        await anyio.sleep_forever()

    model = adviser(stall)
    with anyio.CancelScope() as scope:
        await rewritten(weak_world(), Rewrite(model))
    assert (scope.cancelled_caught, len(model.requests)) == (True, 1)


def test_without_gepa_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gepa", None)
    with pytest.raises(ConfigError, match=r"loopwright\[tune\]"):
        Rewrite(adviser())
