"""A second kind of state goes where conversations go, with no code in any combinator."""

import anyio
import pytest

from loopwright import BestOf, BroadcastFlow, Fallback, Graph, Race, Timeout, as_agent, node
from loopwright.core.kernel.call import CURRENT
from loopwright.core.kernel.scope import Key
from loopwright.core.layers.forks import carry

pytestmark = pytest.mark.anyio

NOTES = Key(None)


class Notes:
    """A list that attempts change in place, as they would a folder, and that branches copy."""

    def __init__(self, lines):
        self.lines = lines
        self.start = len(lines)

    async def attempt(self, *, undone_by_failure):
        return Notes(self.lines)

    async def keep(self):
        pass

    mixes_rivals = True

    async def end_branch(self, *, is_cut_short):
        pass

    async def rewind(self):
        del self.lines[self.start :]

    async def branch(self, *, fresh):
        return Notes(list(self.lines))

    async def merge(self, branches):
        for branch in branches:
            self.lines += branch.lines[branch.start :]

    @property
    def has_changes(self):
        return len(self.lines) > self.start


def write(line, then=None):
    async def step(_):
        lines = NOTES.of(CURRENT.get()).lines
        lines.append(line)
        if then == "fail":
            raise ValueError
        if then == "hang":
            await anyio.sleep_forever()
        return "".join(lines)

    return as_agent(step, name=line)


def graph():
    first = node(write("a"), input_name=(), output_name="x")
    second = node(write("c"), input_name="x", output_name="z")
    return Graph([first, node(write("b"), input_name=(), output_name="y"), second])


@pytest.mark.parametrize(
    ("flow", "expected"),
    [
        (Fallback([write("a", "fail"), write("b")]), "b"),
        (Fallback([Timeout(write("a", "hang"), 0.01), write("b")]), "b"),
        (Race([write("a", "hang"), write("b")]), "b"),
        (BestOf(write("a"), 3, judge=len), "a"),
        (BroadcastFlow([write("a"), write("x", "fail"), write("b")], errors="collect"), "ab"),
        (graph(), "abc"),
    ],
)
async def test_only_the_changes_of_work_that_is_kept_stay(flow, expected):
    async def outer(message):
        carry(CURRENT.get(), NOTES, notes := Notes([]))
        await flow.call(message)
        return "".join(sorted(notes.lines))

    assert (await as_agent(outer).call({})).output == expected
