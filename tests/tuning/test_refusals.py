"""What cannot work is refused before money is spent."""

import pytest

from loopwright import Budget, ConfigError, LLMAgent, Result, Usage
from loopwright.datasets import Rewrite, tune
from tests.support.one_loop import one_loop
from tests.support.tuned import World, adviser, is_right, model, rows

pytestmark = pytest.mark.anyio
UNPRICED = model("mystery", 1, 0)


async def calls_a_model(text):
    return (await HIDDEN.call(text)).output


HIDDEN = LLMAgent(model=UNPRICED)
REFUSALS = {
    "no parameter 'cycle'. Did you mean 'cycles'": {"space": {"cycle": [1]}},
    "cycles.*not 0": {"space": {"cycles": [1, 0]}},
    "cycles.*not -1": {"space": {"cycles": [*range(1, 20), -1]}, "max_candidates": 2},
    "a list of values": {"space": {"writer.model": "openai/gpt-5.6"}},
    "from 1 to 1,000": {"space": {"cycles": []}},
    "are one parameter": {"space": {"cycles": [1], "solve.cycles": [2]}},
    "space is a dict": {"space": [1, 2]},
    "nothing to try": {"space": {"cycles": [3]}},
    "cycles is not a free text": {"space": {"cycles": Rewrite(adviser())}},
    "returns is not a free text": {"space": {"returns": Rewrite(adviser())}},
    "model is not a free text": {"space": {"writer.model": Rewrite(adviser())}},
    "not inside it": {"space": {"writer.system_prompt": [Rewrite(adviser())]}},
    "no column 'gold'": {"space": {"writer.system_prompt": Rewrite(adviser(), columns=["gold"])}},
    "flows by name": {"rivals": [str.strip]},
    "'baseline' is taken": {"rivals": {"baseline": calls_a_model}},
    "too few rows to split: 6 different ones.*takes 10 rows": {"rows": rows(6)},
    "3 different ones among 90": {"rows": rows(3) * 30},
    "takes 500 rows": {"holdout": 0.01},
    "holdout must be": {"holdout": 50},
    "Did you mean 'cheapest'": {"goal": "cheap"},
    "tolerance must be": {"tolerance": float("nan")},
    "max_cost must be": {"max_cost": 0},
    "max_candidates must be": {"max_candidates": 0},
    "too small for the final test.*at least 38 requests": {"budget": Budget(requests=30)},
    r"too small for the final test.*at least \$": {"budget": Budget(usd=0.05)},
    "cheapest.* needs prices.*'mystery'": {
        "goal": "cheapest",
        "space": {"writer.model": [UNPRICED]},
    },
    "needs prices.*'mystery'": {"goal": "cheapest", "rivals": {"rival": calls_a_model}},
    "max_cost needs prices": {"max_cost": 1, "space": {"writer.model": [UNPRICED]}},
    "in dollars needs prices": {
        "budget": Budget(usd=100),
        "space": {"writer.system_prompt": Rewrite(UNPRICED)},
    },
    "each whole row": {"message": None},
}


@pytest.mark.parametrize("words", REFUSALS)
@one_loop
async def test_no_request_is_made(words):
    world = World()
    options = {"rows": rows(60), "message": "task", "scorer": is_right, **REFUSALS[words]}
    with pytest.raises(ConfigError, match=words):
        await tune(world.flow, **options)
    assert world.requests == UNPRICED.requests == []


async def test_a_flow_with_no_loop_has_no_stop_rules():
    with pytest.raises(ConfigError, match="no stop rules to try"):
        await tune(calls_a_model, rows(60), message="task", scorer=is_right)


@pytest.mark.parametrize(
    ("usage", "options", "words", "runs"),
    [
        (Usage(cost=1), {"budget": Budget(usd=10)}, r"too small.*roughly \$31", 1),
        (Usage(cost=1), {"budget": Budget(usd=50)}, r"too small.*about \$74", 8),
        (Usage(requests=1), {"goal": "cheapest"}, "usage with no cost", 1),
        (Usage(), {"goal": "cheapest"}, "cost nothing", 8),
        ("broken", {}, "baseline failed on each.*ValueError: broken", 8),
    ],
)
async def test_what_only_a_run_can_show_is_refused_before_the_search(usage, options, words, runs):
    calls = []

    async def step(text):
        calls.append(text)
        if isinstance(usage, str):
            raise ValueError(usage)
        return Result(text, usage=usage)

    with pytest.raises(ConfigError, match=words):
        await tune(step, rows(60), message="task", scorer=is_right, rivals={"r": step}, **options)
    assert len(calls) == runs


async def test_a_rival_of_unknown_cost_does_not_pass_for_free():
    world = World()
    rivals = {"vague": lambda text: Result(text, usage=Usage(requests=1))}
    with pytest.raises(ConfigError, match="'vague' reported usage with no cost"):
        await tune(
            world.flow, rows(60), message="task", scorer=is_right, rivals=rivals, goal="cheapest"
        )


async def test_a_scorer_that_never_works_is_refused_before_the_search():
    world = World()
    with pytest.raises(ConfigError, match="scorer failed on every output"):
        await tune(world.flow, rows(60), message="task", scorer=lambda *_: 1 / 0, space=world.space)
    assert world.cheap.requests == world.weak.requests == []
