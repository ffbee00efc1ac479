"""A failure that the run got over is replayed, so that the run takes the same way again."""

import json
import sys
from types import SimpleNamespace

import anyio
import pydantic
import pytest

from loopwright import (
    BroadcastFlow,
    Budget,
    BudgetExceeded,
    CycleFlow,
    Fallback,
    LLMAgent,
    Paused,
    Result,
    Retry,
    StoppedByBudget,
    StoreError,
    Timeout,
    Usage,
    Verdict,
    as_agent,
    ask,
    partial_result,
)
from loopwright.models import ModelError
from loopwright.testing import ScriptedModel, tool_call
from tests.support.journals import Dying, contents
from tests.support.provider import Fault, Provider

pytestmark = [pytest.mark.anyio, pytest.mark.steady_clock]
KEY = "sk-test-0123456789abcdef"


class HTTPError(Exception):
    def __init__(self, response, *, code):
        super().__init__()
        self.response, self.code = response, code

    def __str__(self):
        return f"status {self.response.status}"


def raised_by(function):
    try:
        function()
    except Exception as error:
        return error


async def live_and_replayed(error, run):
    seen = []

    @as_agent
    async def step(_):
        raise error

    @as_agent
    async def flow(text):
        try:
            await step.call(text)
        except Exception as caught:
            seen.append(caught)

    for _ in range(2):
        await flow.call("x", **run)
    assert seen[0] is error and seen[1] is not error
    return seen


@pytest.mark.parametrize(
    "make",
    [
        lambda: ValueError("bad", 7),
        lambda: KeyError("name"),
        lambda: TimeoutError(),
        lambda: FileNotFoundError(2, "No such file", "a.txt"),
        lambda: HTTPError(SimpleNamespace(status=429), code=429),
        lambda: raised_by(lambda: json.loads("{")),
        lambda: raised_by(b"\xff".decode),
        lambda: ExceptionGroup("both", [KeyError("a"), OSError("b")]),
    ],
)
@pytest.mark.either_loop
async def test_a_likeness_has_the_class_text_and_simple_attributes(make, run):
    live, replayed = await live_and_replayed(make(), run)
    assert isinstance(replayed, type(live))
    assert (type(replayed).__name__, str(replayed)) == (type(live).__name__, str(live))
    for name in ("code", "errno", "lineno"):
        assert getattr(replayed, name, None) == getattr(live, name, None)
    assert repr(getattr(replayed, "exceptions", ())) == repr(getattr(live, "exceptions", ()))


async def test_a_validation_error_is_still_caught_as_one(run):
    error = raised_by(lambda: pydantic.TypeAdapter(int).validate_python("seven"))
    live, replayed = await live_and_replayed(error, run)
    assert isinstance(replayed, pydantic.ValidationError)
    assert str(live) in str(replayed)


async def test_a_class_that_is_not_loaded_is_never_imported(run):
    class Stored(LookupError):
        def __init__(self):
            super().__init__("gone")
            type(self).__module__, type(self).__qualname__ = "this", "Unloaded"

    async def fail(_):
        raise Stored

    flow = BroadcastFlow([fail], errors="collect")
    await flow.call("x", **run)
    Stored.__qualname__ = "Renamed"
    [replayed] = (await flow.call("x", **run)).output
    assert (type(replayed), str(replayed)) == (LookupError, "gone")
    assert "this" not in sys.modules


@pytest.mark.parametrize("kind", [Retry, Fallback])
async def test_what_a_predicate_said_of_the_real_exception_stands(kind, run):
    tries = []

    async def fetch(text):
        tries.append(text)
        if len(tries) == 1:
            raise HTTPError(SimpleNamespace(status=429), code=None)
        return "page"

    def busy(error):
        return error.response.status == 429

    flow = Retry(fetch, on=busy, wait=0) if kind is Retry else Fallback([fetch, fetch], on=busy)
    assert [(await flow.call("x", **run)).output for _ in range(2)] == ["page", "page"]
    assert len(tries) == 2


@pytest.mark.parametrize(
    "text",
    [
        f"Incorrect key: {KEY}",
        "GET https://example.test/v1?api_key=0123456789abcdef failed",
        "Authorization: Bearer 0123456789abcdef",
        "cannot reach postgresql://app:0123456789abcdef@db/prod",
        "refused shop-0123456789abcdef",
    ],
)
@pytest.mark.either_loop
async def test_keys_in_an_exception_are_not_stored(text, steps, store, run, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "shop-0123456789abcdef")

    async def fail(_):
        error = RuntimeError(text)
        error.api_key, error.url = "0123456789abcdef", text
        error.headers = {"x-api-key": "0123456789abcdef"}
        raise error

    flow = BroadcastFlow([fail], separator="", errors="collect") >> steps("report") >> fail
    for _ in range(2):
        with pytest.raises(RuntimeError, match="0123456789abcdef"):  # the live one stays whole
            await flow.call("x", **run)
    assert "0123456789abcdef" not in await contents(store)
    assert steps.runs == {"report": 1}


async def test_keys_in_a_collected_exception_are_not_stored_with_the_output(store, run):
    async def fail(_):
        raise HTTPError(SimpleNamespace(status=KEY), code=401)

    await BroadcastFlow([fail], errors="collect").call("x", **run)
    assert KEY not in await contents(store)


async def test_a_models_key_is_not_stored_when_the_provider_echoes_it(tmp_path, store, run):
    with Provider([Fault(401, "No such key: plain-0123456789"), "Hello."]) as provider:
        agent = LLMAgent(model=provider.model(api_key="plain-0123456789"))
        with pytest.raises(ModelError, match="No such key"):
            await agent.call("Hi", **run, context={"key": KEY})
        assert (await agent.call("Hi", **run)).output == "Hello."
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"Hello." in stored and b"0123456789" not in stored


async def test_a_model_that_gave_no_valid_output_is_asked_again_on_resume(run):
    model = ScriptedModel(["no", "no", "no", Verdict(True)])
    agent = LLMAgent(model=model, output_type=Verdict)
    with pytest.raises(ModelError):
        await agent.call("Judge", **run)
    result = await agent.call("Judge", **run)
    assert (result.output, result.usage.requests) == (Verdict(True), 4)


async def test_a_timeout_that_passed_stays_passed(steps, run):
    async def slow(text):
        steps.runs["slow"] += 1
        await anyio.sleep_forever() if steps.runs["slow"] == 1 else None

    def flow(seconds):
        return Fallback([Timeout(slow, seconds), steps("backup")])

    assert (await flow(0.2).call("x", **run)).output == "x backup"
    assert (await flow(60).call("x", **run)).output == "x backup"
    assert steps.runs == {"slow": 1, "backup": 1}


async def test_work_that_was_in_time_stays_in_time(steps, run):
    async def patient(text):
        await anyio.sleep(0.01)
        return await steps("a").call(text)

    await Timeout(patient, 60).call("x", **run)
    assert (await Timeout(patient, 1e-6).call("x", **run)).output == "x a"


async def test_a_timeout_binds_again_once_a_finished_call_has_new_work(steps, run):
    async def item(_):
        if steps.down:
            raise ConnectionError
        await anyio.sleep_forever()

    inner = BroadcastFlow([item], errors="collect")
    steps.down = {"item"}
    await Timeout(inner, 60).call("x", **run)
    steps.down = set()
    with pytest.raises(TimeoutError, match="took longer"):
        await Timeout(inner, 0.05).call("x", **run, retry_failed=True)


async def test_a_timeout_that_failed_the_run_starts_afresh(steps, run):
    async def wait(text):
        await anyio.sleep_forever() if steps.down else None
        return text

    steps.down = {"wait"}
    with pytest.raises(TimeoutError):
        await Timeout(wait, 0.01).call("x", **run)
    steps.down = set()
    assert (await Timeout(wait, 60).call("x", **run)).output == "x"


def cut_short(steps):
    """A branch that has paid for a request is cancelled by its sibling's failure."""
    paid = anyio.Event()

    async def pay(text):
        steps.runs["pay"] += 1
        return Result(text, usage=Usage(requests=1, cost=0.5))

    async def linger(_):
        paid.set()
        steps.runs["linger"] += 1
        await anyio.sleep_forever()

    async def fail(_):
        await paid.wait()
        raise ConnectionError

    late = as_agent(pay).hook(before_call=lambda _: anyio.sleep(0.01))
    return Fallback([BroadcastFlow([fail, late >> linger]), steps("backup")])


async def test_branches_that_a_failure_cancelled_do_not_run_again(steps, run):
    flow = cut_short(steps)
    first, again = await flow.call("x", **run), await flow.call("x", **run)
    assert first.usage == again.usage == again.steps[0].usage == Usage(requests=1, cost=0.5)
    assert steps.runs == {"pay": 1, "linger": 1, "backup": 1}


async def test_spending_counts_even_if_the_replay_never_comes_past_it(steps, store, run):
    flow = cut_short(steps)
    with pytest.raises(StoreError):  # between the failure and the record of what it cancelled
        await flow.call("x", store=Dying(store, 3), run_id="run")
    assert (await flow.call("x", **run)).usage == Usage(requests=1, cost=0.5)
    assert steps.runs["pay"] == 1


async def test_a_larger_budget_makes_request_four_not_request_one(store, run):
    def look() -> str:
        return "nothing"

    model = ScriptedModel(lambda request: tool_call("look") if len(request.messages) < 7 else "ok")
    agent = LLMAgent(model=model, tools=[look])
    for options in ({"budget": Budget(requests=3)}, {}):  # the budget is kept with the run
        with pytest.raises(BudgetExceeded) as refusal:
            await agent.call("Search", **run, **options)
        assert partial_result(refusal.value).usage.requests == len(model.requests) == 3
    result = await agent.resume("run", store=store, budget=Budget(requests=4))
    assert (result.output, result.usage.requests) == ("ok", 4)
    assert [len(request.messages) for request in model.requests] == [1, 3, 5, 7]


def spender(steps):
    async def spend(count):
        steps.runs["spend"] += 1
        return Result(count + 1, usage=Usage(requests=1))

    return as_agent(spend)


async def test_a_raised_budget_lets_a_cycle_go_on_and_later_steps_see_it(steps, run):
    flow = CycleFlow([spender(steps)], cycles=9) >> steps("publish")
    for requests, output in [(2, "2 publish"), (2, "2 publish"), (5, "5 publish")]:
        result = await flow.call(0, **run, budget=Budget(requests=requests))
        assert (result.output, result.steps[0].stopped) == (output, StoppedByBudget())
    assert steps.runs == {"spend": 5, "publish": 2}


@pytest.mark.parametrize("own_run", [{}, {"run_id": "inner"}])
async def test_recorded_spending_counts_against_the_budget_first(steps, run, own_run):
    spend = spender(steps)

    @as_agent
    async def flow(count):
        await spend.call(count, **own_run)
        await ask("Again?")
        await spend.call(count + 1)

    with pytest.raises(Paused):
        await flow.call(0, **run, budget=Budget(requests=1))
    with pytest.raises(BudgetExceeded):
        await flow.call(0, **run, human=str)
    assert steps.runs == {"spend": 1}
