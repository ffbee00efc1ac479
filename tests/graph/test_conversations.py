"""What a model agent remembers when several nodes use it."""

import pytest

from loopwright import Graph, LLMAgent, node
from loopwright.testing import ScriptedModel
from tests.support.graphs import step

pytestmark = pytest.mark.anyio


def asking(agent, name, after):
    async def run(_):
        return (await agent.call(name)).text

    return node(run, name=name, input_name=after, output_name=f"from_{name}")


def heard(model):
    said = ([m.text for m in request.messages if m.role == "user"] for request in model.requests)
    return {texts[-1]: "".join(texts) for texts in said}


async def test_a_node_hears_the_nodes_before_it_while_others_run_beside_them():
    model = ScriptedModel(["ok"] * 3)
    agent = LLMAgent(name="writer", model=model)
    nodes = [
        asking(agent, "a", ()),
        asking(agent, "b", ("from_a",)),
        step("side", "y", lambda: 1),
        asking(agent, "c", ("from_b", "y")),
    ]
    await Graph(nodes).call({})
    assert heard(model) == {"a": "a", "b": "ab", "c": "abc"}


async def test_nodes_side_by_side_do_not_hear_each_other_and_the_next_hears_both():
    model = ScriptedModel(["ok"] * 3)
    agent = LLMAgent(name="writer", model=model)
    nodes = [
        asking(agent, "a", ()),
        step("first", "y", lambda: 1),
        asking(agent, "b", ("y",)),
        asking(agent, "c", ("from_a", "from_b")),
    ]
    await Graph(nodes).call({})
    assert heard(model) == {"a": "a", "b": "b", "c": "abc"}
