"""`parameters()` and `replace()`."""

from dataclasses import dataclass
from itertools import count

import anyio
import pytest

from loopwright import (
    BaseAgent,
    BestOf,
    BranchFlow,
    Budget,
    ConfigError,
    Critic,
    CycleFlow,
    Flow,
    Graph,
    HandoffFlow,
    LLMAgent,
    Memory,
    Paused,
    Retry,
    SequentialFlow,
    Throttle,
    Writer,
    as_agent,
    ask,
    node,
    tool,
)
from loopwright.models import LiteLLMModel, OpenAIModel
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.anyio


def echoing(**options):
    return ScriptedModel(lambda request: str(request.system), **options)


def refine():
    writer = Writer(model="openai/small", settings={"temperature": 0.5})
    critic = Critic(model="openai/large", criteria=["Short"])
    return CycleFlow([writer], observer=critic, cycles=5, budget=Budget(usd=2), name="refine")


class Repeat(Flow):
    def __init__(self, step, times=2, *, joiner=" "):
        super().__init__([step], name=f"repeat{times}")
        self.times, self.joiner = times, joiner

    async def orchestrate(self, context, message):
        results = [await context.step(self.parts[0], message) for _ in range(self.times)]
        return self.joiner.join(result.output for result in results)


def test_parameters_are_the_plain_arguments_with_their_defaults():
    found = refine().parameters()
    assert (
        found.items()
        >= {
            "cycles": 5,
            "patience": None,
            "budget.usd": 2,
            "writer.model": "openai/small",
            "writer.system_prompt": None,
            "writer.settings.temperature": 0.5,
            "critic.criteria": ["Short"],
        }.items()
    )
    assert not found.keys() & {"name", "steps", "until", "writer.remember", "writer.tools"}


def test_a_copy_has_the_changes_and_the_original_does_not():
    flow = refine()
    before = flow.parameters()
    changes = {"cycles": 3, "budget.usd": 1, "critic.criteria": ["Kind"], "writer.settings.seed": 7}
    assert flow.replace(changes).parameters() == before | changes
    assert flow.replace({"refine.cycles": 2}).parameters()["cycles"] == 2
    cold = flow.replace({"writer.settings.temperature": None})
    assert "writer.settings.temperature" not in cold.parameters()
    flow.parameters()["critic.criteria"].append("Long")
    assert flow.parameters() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cycels": 3}, "Did you mean 'cycles'"),
        ({"model": "x"}, "'writer.model' or 'critic.model'"),
        ({"writer.temperature": 1}, "'writer.settings.temperature'"),
        ({"cycles": 0}, "cycles must be a whole number"),
        ({"writer.on_truncated": "no"}, "writer.on_truncated: on_truncated must be one of"),
        ({"writer.settings.api_key": "k"}, "is a secret"),
        ({"writer.settings": {"api_key": "k"}}, "secret is no parameter"),
        ({"observer": None, "critic.criteria": ["x"]}, "takes that agent out"),
        (["cycles"], "takes a dict"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(changes, message):
    with pytest.raises(ConfigError, match=message):
        refine().replace(changes)


def test_agents_with_one_name_are_numbered():
    flow = Retry(str.upper, attempts=2) >> Retry(str.lower, attempts=4)
    with pytest.raises(ConfigError, match="ambiguous.*'retry-1.attempts' or 'retry-2.attempts'"):
        flow.replace({"retry.attempts": 1})
    found = flow.replace({"retry-2.attempts": 5}).parameters()
    assert (found["retry-1.attempts"], found["retry-2.attempts"]) == (2, 5)


async def test_a_users_flow_needs_no_code_for_it():
    flow = Repeat(LLMAgent(name="a", model=echoing(), system_prompt="x"))
    flow.joiner = "-"
    copy = flow.replace({"times": 3, "a.system_prompt": "y"})
    assert (type(copy), copy.name) == (Repeat, "repeat3")
    assert (await copy.call("")).output == "y-y-y"
    assert (await flow.call("")).output == "x-x"


async def test_a_dataclass_and_a_subclass_that_passes_options_on():
    @dataclass(frozen=True)
    class Pad(BaseAgent):
        width: int = 3

        async def handle(self, message):
            return message.rjust(self.width)

    class Poet(LLMAgent):
        def __init__(self, mood, **options):
            super().__init__(system_prompt=f"Be {mood}", **options)

    flow = SequentialFlow([Poet("sad", name="Poet", model=echoing()), Pad()])
    assert "Poet.system_prompt" not in flow.parameters()
    copy = flow.replace({"Poet.mood": "glad", "Pad.width": 9, "Poet.remember": False})
    assert (await copy.call("")).output == "  Be glad"


async def test_generators_and_lists_that_change_later():
    steps = [str.upper]
    listed, generated = SequentialFlow(steps), SequentialFlow(step for step in steps)
    steps.append(len)
    for flow in (listed, generated):
        assert (await flow.replace({}).call("a")).output == "A"


async def test_a_users_log_and_endless_iterator_stay_shared():
    class Numbering(BaseAgent):
        def __init__(self, log, numbers):
            self.log, self.numbers = log, numbers

        async def handle(self, message):
            self.log.append(next(self.numbers))

    agent = Numbering(log := [], (n for n in count()))
    await agent.call("")
    await agent.replace({}).call("")
    assert log == [0, 1]


async def test_hooks_carry_over_once_and_later_ones_stay_apart():
    seen = []

    class Noisy(Repeat):
        def __init__(self, step, times=1):
            super().__init__(step, times)
            self.hook(before_call=lambda _: seen.append(self.times))

    flow = Noisy(Retry(str.upper).hook(before_call=lambda _: seen.append("inner")))
    flow.hook(before_call=lambda _: seen.append("outer"))
    copy = flow.replace({"times": 2, "retry.attempts": 1})
    flow.hook(before_call=lambda _: seen.append("late"))
    await copy.call("a")
    assert seen == [2, "outer", "inner", "inner"]


async def test_a_memory_carries_over_even_from_a_users_constructor():
    model = ScriptedModel(lambda request: str(len(request.messages)))

    class Chat(LLMAgent):
        def __init__(self, system_prompt=None):
            super().__init__(model=model, system_prompt=system_prompt, memory=Memory())

    for agent in (LLMAgent(model=model, memory=Memory()), Chat()):
        await agent.call("a")
        assert (await agent.replace({"system_prompt": "x"}).call("b")).output == "3"


@pytest.mark.parametrize("limited", ["throttle", "model"])
async def test_a_limit_holds_across_the_original_and_its_copy(limited):
    busy = []

    async def reply(request):
        busy.append(request)
        await anyio.sleep(0.01)
        seen.append(len(busy))
        busy.pop()
        return "ok"

    model = ScriptedModel(reply, concurrency=1 if limited == "model" else None)
    flow = Throttle(LLMAgent(name="a", model=model), 1 if limited == "throttle" else 9)
    seen = []
    async with anyio.create_task_group() as tasks:
        for each in (flow, flow.replace({"a.model.attempts": 1})):
            tasks.start_soon(each.call, "x")
    assert seen == [1, 1]


async def test_an_agent_that_is_used_twice_stays_one():
    agent = LLMAgent(name="a", model=echoing())
    flow = SequentialFlow([agent, BranchFlow(bool, {True: Retry(agent)})])
    copy = flow.replace({"a.system_prompt": "new"})
    assert copy.parts[0] is copy.parts[1].parts[1].parts[0] is not agent
    assert (await copy.call("x")).output == "new"


async def test_a_renamed_agent_keeps_its_name_and_its_mark():
    flow = SequentialFlow([as_agent(Retry(str.upper), name="loud")])
    assert flow.replace({"loud.attempts": 1}).parts[0].name == "loud"
    once = as_agent(as_agent(str.upper), at_most_once=True)
    assert once.replace({}).fingerprint() == once.fingerprint() != as_agent(str.upper).fingerprint()


async def test_a_graphs_agent_goes_by_its_nodes_name():
    first = node(LLMAgent(model=echoing()), name="draft", input_name="topic", output_name="text")
    last = node(lambda text: text.upper(), name="shout", output_name="loud")
    graph = Graph([first, last], edges=[(first, last)], output="loud")
    assert (await graph.replace({"draft.system_prompt": "hi"}).call("x")).output == "HI"


async def test_handoffs_lead_to_the_changed_agent():
    front = LLMAgent(name="front", model=ScriptedModel([tool_call("transfer_to_back")]))
    back = LLMAgent(name="back", model=echoing())
    flow = HandoffFlow([front, back], handoffs={front: [back]})
    assert (await flow.replace({"back.system_prompt": "new"}).call("x")).output == "new"


@pytest.mark.parametrize("offer", [lambda agent: agent, lambda agent: tool(agent, sequential=True)])
async def test_an_agent_that_is_a_tool_is_changed_and_keeps_its_description(offer):
    helper = LLMAgent(name="helper", model=echoing())
    helper.__doc__ = "Helps."
    model = ScriptedModel([tool_call("helper", message="x"), "ok"])
    boss = LLMAgent(model=model, tools=[offer(helper)])
    await boss.replace({"helper.system_prompt": "new"}).call("x")
    assert model.requests[1].messages[-1].text == "new"
    assert model.requests[1].tools[0].description == "Helps."


def test_a_change_that_a_function_would_miss_is_refused():
    writer = Writer(model="openai/small")

    async def polish(text):
        return await writer.call(text)

    flow = BestOf(writer >> polish, 2, judge=len)
    assert flow.replace({"n": 3}).parameters()["n"] == 3
    with pytest.raises(ConfigError, match="'polish' uses 'writer' by itself"):
        flow.replace({"writer.system_prompt": "x"})


async def test_code_can_give_a_model_object_or_a_function():
    flow = Retry(Writer(model="openai/small"))
    copy = flow.replace({"writer.model": echoing(), "writer.system_prompt": lambda: "made"})
    assert (await copy.call("x")).output == "made"


def test_a_shared_model_changes_for_one_agent_and_loses_the_old_price():
    model = OpenAIModel("small", base_url="http://127.0.0.1:9/v1", price=(1, 2), attempts=7)
    flow = LLMAgent(name="a", model=model) >> LLMAgent(name="b", model=model)
    found = flow.replace({"a.model": "large"}).parameters()
    assert [found[f"a.model{k}"] for k in ("", ".price", ".attempts")] == ["large", None, 7]
    assert [found[f"b.model{k}"] for k in ("", ".price")] == ["small", [1, 2]]


def test_keys_and_addresses_are_never_listed():
    class Fetch(BaseAgent):
        def __init__(self, token, source, options, max_tokens=5): ...

    settings = {"api_key": "hush-1", "api_base": "http://hush", "extra_headers": {"a": "hush"}}
    model = LiteLLMModel("openai/a", api_key="hush-2", api_base="http://hush", settings=settings)
    fetch = Fetch("hush-3", "postgresql://me:hush@db/a", {"password": "hush-4"})
    found = (LLMAgent(model=model, settings=settings) >> fetch).parameters()
    assert "hush" not in repr(found)
    assert found["Fetch.max_tokens"] == 5


async def test_new_settings_keep_the_hidden_ones():
    model = echoing()
    agent = LLMAgent(model=model, settings={"api_key": "k", "seed": 1})
    await agent.replace({"settings": {"top_p": 0.5}}).call("x")
    assert model.requests[0].settings == {"api_key": "k", "top_p": 0.5}


async def test_a_copy_resumes_the_originals_run(tmp_path):
    model = echoing()
    flow = LLMAgent(model=model, system_prompt="a") >> ask >> Writer(model=model)
    async with SQLiteStore(tmp_path / "runs.db") as store:
        with pytest.raises(Paused) as pause:
            await flow.call("x", store=store, run_id="r")
        copy = flow.replace({"writer.system_prompt": "b"})
        result = await copy.resume("r", store=store, answers={pause.value.questions[0].id: "y"})
    assert (result.output, len(model.requests)) == ("b", 2)


def test_a_remote_flow_is_known_by_its_name_and_its_queue(tmp_path):
    pytest.importorskip("temporalio")
    from loopwright.temporal import Fleet

    def remote(name, queue):
        return Fleet(store=store, task_queue=queue).flow(name)

    with SQLiteStore(tmp_path / "runs.db") as store:
        flow = remote("a", "live")
        assert flow.parameters() == {}
        assert Retry(flow).replace({"attempts": 1}).parts == (flow,)
        assert flow.replace({}).fingerprint() == remote("a", "live").fingerprint()
        others = remote("b", "live"), remote("a", "staging")
        assert len({each.fingerprint() for each in (flow, *others)}) == 3
