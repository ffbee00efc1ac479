"""`loopwright.testing`."""

import threading

import anyio
import pytest

from loopwright import ConfigError, LLMAgent, Usage, Verdict
from loopwright.models import TruncatedReplyError, UnavailableError
from loopwright.testing import ScriptedModel, ScriptedReply, ScriptError, override_model, tool_call

pytestmark = pytest.mark.anyio


def greet(name: str) -> str:
    return f"Hello, {name}"


async def test_a_script_calls_tools_and_keeps_its_requests():
    both = [tool_call("greet", name="Bo"), tool_call("greet", name="Cy")]
    model = ScriptedModel([tool_call("greet", name="Al"), both, "Done."])
    assert (await LLMAgent(model=model, tools=[greet]).call("Go.")).output == "Done."
    assert [len(request.messages) for request in model.requests] == [1, 3, 6]
    results = {m.call_id: m.text for m in model.requests[-1].messages if m.role == "tool"}
    assert list(results.values()) == ["Hello, Al", "Hello, Bo", "Hello, Cy"]


async def test_a_function_or_a_value_can_be_the_reply():
    async def judge(request):
        return Verdict(done=True, feedback=request.messages[-1].text)

    result = await LLMAgent(model=ScriptedModel(judge), output_type=Verdict).call("Fine.")
    assert result.output == Verdict(done=True, feedback="Fine.")


async def test_a_fuller_reply_sets_chunks_usage_and_a_break():
    broken = ScriptedReply(chunks=["x"], error=UnavailableError(usage=Usage(1, 1)))
    model = ScriptedModel(
        [broken, ScriptedReply(chunks=["a", "b"], usage=Usage(4, 2))], price=(1, 1)
    )
    events = []
    result = await LLMAgent(model=model).call("Hi", on_event=events.append)
    assert [event.text for event in events if event.type == "text_delta"] == ["x", "a", "b"]
    assert (result.output, result.usage) == ("ab", Usage(5, 3, requests=2, cost=0.000008))


async def test_a_reply_can_be_truncated():
    with pytest.raises(TruncatedReplyError):
        await LLMAgent(model=ScriptedModel([ScriptedReply("Once", finish="length")])).call("Hi")


async def test_input_tokens_grow_with_the_conversation_and_start_again_with_the_next():
    script = [tool_call("greet", name="Al"), "Done."] * 2
    agent, events = LLMAgent(model=ScriptedModel(script), tools=[greet]), []
    for _ in range(2):
        await agent.call("Go.", on_event=events.append)
    sizes = [event.usage.input_tokens for event in events if event.type == "request_finished"]
    assert sizes[0] < sizes[1] and sizes[:2] == sizes[2:]


async def test_a_script_that_runs_out_says_what_was_asked():
    with pytest.raises(ScriptError, match="request 1, which ends with 'Anyone'"):
        await LLMAgent(model=ScriptedModel([])).call("Anyone")


async def test_a_wrong_script_is_refused():
    with pytest.raises(ConfigError, match="list of replies"):
        ScriptedModel("Hello")
    with pytest.raises(ConfigError, match="chunks"):
        ScriptedReply("a", chunks=["b"])
    with pytest.raises(ConfigError, match="NoneType"):
        await LLMAgent(model=ScriptedModel(lambda request: None)).call("Hi")


def saying(text):
    return ScriptedModel(lambda request: text, name=text)


async def test_overrides_nest_and_end():
    agent = LLMAgent(model=saying("own"))
    with override_model(saying("outer")):
        with override_model(saying("inner")):
            assert (await agent.call("Hi")).output == "inner"
        assert (await agent.call("Hi")).output == "outer"
    assert (await agent.call("Hi")).output == "own"


async def test_overrides_can_each_choose_their_agents():
    agents = [LLMAgent(model=saying(name)) for name in "abc"]
    with (
        override_model(saying("A"), where=lambda model: model.name == "a"),
        override_model(saying("B"), where=lambda model: model.name == "b"),
    ):
        assert [(await agent.call("Hi")).output for agent in agents] == ["A", "B", "c"]


def test_an_override_reaches_other_threads():
    agent, outputs = LLMAgent(model=saying("own")), []
    with override_model(saying("override")):
        thread = threading.Thread(target=lambda: outputs.append(agent.call_sync("Hi").output))
        thread.start()
        thread.join()
    assert outputs == ["override"]


async def test_tasks_keep_their_own_overrides():
    agent, outputs = LLMAgent(model=saying("own")), {}
    entered = {name: anyio.Event() for name in "ab"}

    async def use(name):
        with override_model(saying(name)):
            entered[name].set()
            for event in entered.values():
                await event.wait()
            outputs[name] = (await agent.call("Hi")).output

    async with anyio.create_task_group() as tasks:
        for name in entered:
            tasks.start_soon(use, name)
    assert outputs == {"a": "a", "b": "b"}
