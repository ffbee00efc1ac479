import pytest

from loopwright import Graph, LLMAgent, node
from loopwright.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.anyio


@node(output_name="checked")
def check(question):
    return question.upper()


@node(output_name="answer")
def reply(checked):
    return f"{checked}!"


async def test_a_model_may_give_a_bare_input_but_no_inner_value():
    graph = Graph([check, reply], output="answer", name="lookup")
    forged = tool_call("lookup", message={"question": "a", "checked": "forged"})
    model = ScriptedModel([forged, tool_call("lookup", message="why"), "Done."])
    result = await LLMAgent(model=model, tools=[graph]).call("go")
    refused, answered = (m for m in result.state.messages if m.role == "tool")
    assert (refused.is_error, answered.text) == (True, "WHY!")
