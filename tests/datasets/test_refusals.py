"""Slips that would give a false score, a second bill or a file that does not open."""

import pytest

from loopwright import BestOf, ConfigError, CycleFlow, Flow, LLMAgent, Writer
from loopwright.datasets import evaluate, run_rows
from loopwright.testing import ScriptedModel

pytestmark = pytest.mark.anyio

ROWS = [{"id": f"q{n}", "question": f"{n} + 1?", "answer": str(n + 1)} for n in range(3)]
MODEL = ScriptedModel(lambda request: "1")


def score(output, row):
    return output == row["answer"]


class Relay(Flow):
    async def orchestrate(self, context, message):
        return await context.step(self.parts[0], message)


@pytest.mark.parametrize(
    "flow",
    [
        LLMAgent(model=MODEL),
        CycleFlow([Writer(model=MODEL)], cycles=1),
        BestOf(Writer(model=MODEL), 2, judge=len),
        Relay([Writer(model=MODEL)]),
    ],
)
async def test_a_model_that_is_sent_the_answers_is_refused(flow):
    with pytest.raises(ConfigError, match=r"whole row \(id, question, answer\)"):
        await evaluate(flow, ROWS, scorer=score)
    for message in ("question", dict):
        assert (await evaluate(flow, ROWS, scorer=score, message=message)).rows == 3


async def test_a_flow_that_picks_its_own_columns_is_evaluated():
    flow = (lambda row: row["question"]) >> LLMAgent(model=MODEL)
    assert (await evaluate(flow, ROWS, scorer=score)).rows == 3


async def test_a_workbook_is_refused_as_the_output(tmp_path):
    with pytest.raises(ConfigError, match=r"Name a \.csv file"):
        await run_rows(str.upper, ROWS, message="question", out=tmp_path / "out.XLSX")
    assert not list(tmp_path.iterdir())
