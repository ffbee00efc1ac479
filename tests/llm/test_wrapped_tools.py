"""A tool inside a retry, a timeout, a throttle or a fallback is still that tool."""

import pytest

from loopwright import Fallback, Retry, Throttle, Timeout, ask_first, tool
from loopwright.testing import tool_call
from tests.support.conversations import results, scripted

pytestmark = pytest.mark.anyio

policies = pytest.mark.parametrize(
    "wrap",
    [
        Retry,
        lambda step: Timeout(step, 60),
        lambda step: Throttle(step, concurrency=1),
        lambda step: Fallback([step, str]),
        lambda step: Retry(Timeout(step, 60)),
    ],
)


def delete_row(row: int) -> str:
    """Delete one row.

    Args:
        row: Its number.
    """
    return f"deleted {row}"


@policies
async def test_the_model_is_shown_the_same_tool(wrap):
    helper = scripted("Hi.", name="helper")
    for source in (delete_row, helper, tool(delete_row, name="drop", description="Drop it.")):
        assert tool(wrap(source)).spec == tool(source).spec


@policies
async def test_permissions_judge_it_by_its_name_and_arguments(wrap):
    agent = scripted(
        [tool_call("delete_row", row=1), tool_call("delete_row", row=2)],
        "Done.",
        tools=[wrap(delete_row), wrap(scripted("Hi.", name="helper"))],
        permissions=[ask_first("delete_*", when=lambda call: call.args.get("row") == 1)],
    )
    result = await agent.call("Go.", human=lambda question: False)
    declined, done = results(result)
    assert (declined.is_error, done.text) == (True, "deleted 2")


async def test_it_keeps_its_options_and_can_be_given_others():
    careful = tool(delete_row, sequential=True, at_most_once=True, max_result_chars=5)
    wrapped = tool(Timeout(careful, 60), max_result_chars=9)
    assert (wrapped.sequential, wrapped.at_most_once, wrapped.max_result_chars) == (True, True, 9)
    assert tool(Retry(careful, name="purge")).name == "purge"
