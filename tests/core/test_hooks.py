import anyio
import pytest

from loopwright import (
    BranchFlow,
    BroadcastFlow,
    ConfigError,
    CycleFlow,
    MapFlow,
    Result,
    Retry,
    SequentialFlow,
    Usage,
    as_agent,
    ask,
    current_call,
    partial_result,
)

pytestmark = pytest.mark.anyio


async def step(text):
    return text + "s"


async def test_every_chain_runs_in_its_order():
    log = []

    def note(name):
        return lambda value: log.append((name, getattr(value, "message", str(value))))

    async def later(text):
        await anyio.lowlevel.checkpoint()
        return text + "2"

    flow = CycleFlow([step], observer=lambda text: text + "o", returns="observer")
    assert flow.hook(alter_message_before_call=[lambda text: text + "1", later]) is flow
    flow.hook(
        alter_message_before_call=lambda text: text + "3",
        alter_message_before_cycle=lambda text: text + "b",
        alter_message_after_cycle=lambda text: text + "a",
        alter_message_after_call=str.upper,
        **{
            f"{when}_{what}": note(f"{when}_{what}")
            for when in ("before", "after")
            for what in ("call", "cycle", "step")
        },
    )
    assert (await SequentialFlow([flow]).call("")).output == "123BSOA"
    assert log == [
        ("before_call", "123"),
        ("before_cycle", "123b"),
        ("before_step", "123b"),
        ("after_step", "123b"),
        ("after_cycle", "123bsoa"),
        ("after_call", "123bsoa"),
    ]


async def custom(text):
    return await as_agent(step).call(text)


@pytest.mark.parametrize(
    "build",
    [
        lambda: SequentialFlow([step]),
        lambda: BroadcastFlow([step]),
        lambda: MapFlow(step),
        lambda: Retry(step),
        lambda: as_agent(custom),
    ],
)
async def test_step_hooks_fire_on_every_flow(build):
    seen, flow = [], build()
    flow.hook(before_step=seen.append, after_step=seen.append)
    await flow.call(["x"] if isinstance(flow, MapFlow) else "x")
    assert [(s.name, s.message, s.result and s.result.output) for s in seen] == [
        ("step", "x", None),
        ("step", "x", "xs"),
    ]


async def test_on_error_sees_the_exception_at_each_level_and_cannot_swallow_it():
    seen = []

    def note(error):
        seen.append((current_call().path, type(error)))

    inner = as_agent(lambda n: 1 / n, name="divide").hook(on_error=note, after_call=seen.append)
    with pytest.raises(ZeroDivisionError):
        await SequentialFlow([inner]).hook(on_error=note).call(0)
    assert seen == [("sequence/divide", ZeroDivisionError), ("sequence", ZeroDivisionError)]


async def test_an_alter_hook_that_returns_none_is_named():
    def forgetful(text):
        pass

    with pytest.raises(ConfigError, match="alter_message_before_call hook 'forgetful'"):
        await as_agent(step).hook(alter_message_before_call=forgetful).call("x")


@pytest.mark.parametrize(
    ("hooks", "fix"),
    [
        ({"befor_call": print}, "Did you mean 'before_call'"),
        ({"after_cycle": print}, "Only a CycleFlow"),
        ({"before_call": "print"}, "must be a function"),
        ({"before_call": lambda: None}, "one argument"),
    ],
)
async def test_a_wrong_hook_is_refused_and_none_is_attached(hooks, fix):
    agent = as_agent(step)
    with pytest.raises(ConfigError, match=fix):
        agent.hook(alter_message_after_call=str.upper, **hooks)
    assert (await agent.call("x")).output == "xs"


@pytest.mark.parametrize("when", ["before_step", "after_step"])
@pytest.mark.parametrize(
    "build", [lambda: SequentialFlow([step]), lambda: MapFlow(step), lambda: as_agent(custom)]
)
async def test_what_a_step_hook_calls_is_no_step(build, when):
    seen, flow = [], build()

    async def review(info):
        seen.append((await ask(f"Run {info.name}?"), (await as_agent(step).call("log")).output))

    flow.hook(**{when: review})
    message = ["x"] if isinstance(flow, MapFlow) else "x"
    result = await SequentialFlow([flow]).call(message, human=lambda question: question.text)
    assert result.output in ("xs", ["xs"])
    assert seen == [("Run step?", "logs")]


async def test_a_flow_that_a_hook_calls_has_its_own_step_hooks():
    seen = []
    inner = SequentialFlow([step]).hook(before_step=lambda info: seen.append(info.message))
    await SequentialFlow([step]).hook(before_call=lambda _: inner.call("log")).call("x")
    assert seen == ["log"]


def fail(_):
    raise ConnectionError


@pytest.mark.parametrize(
    ("build", "work"),
    [
        (lambda: SequentialFlow([step, fail]), "xs"),
        (lambda: SequentialFlow([fail]), None),
        (lambda: CycleFlow([step, fail]), "xs"),
        (lambda: BroadcastFlow([fail]), None),
        (lambda: BroadcastFlow([step, fail], concurrency=1), ["xs"]),
        (lambda: BranchFlow(step, {"xs": SequentialFlow([step, fail])}), "xs"),
        (lambda: BranchFlow(fail, {"xs": step}), None),
    ],
)
async def test_what_a_hook_calls_is_counted_but_is_not_the_work_so_far(build, work):
    alert = as_agent(lambda _: Result("sent", usage=Usage(requests=1)))
    with pytest.raises(ConnectionError) as failure:
        await build().hook(before_call=alert.call, on_error=alert.call).call("x")
    partial = partial_result(failure.value)
    assert (partial.output, partial.usage.requests) == (work, 2)
