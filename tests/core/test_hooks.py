import anyio
import pytest

from loopwright import (
    BroadcastFlow,
    ConfigError,
    CycleFlow,
    MapFlow,
    Retry,
    SequentialFlow,
    as_agent,
    current_call,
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
