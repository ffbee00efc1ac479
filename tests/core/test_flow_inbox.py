"""A flow of one's own that asks for its run's messages more than once."""

import pytest

from loopwright import Flow
from loopwright.stores import SQLiteStore

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("withheld", [False, True])
async def test_a_flow_may_claim_its_messages_in_each_round(tmp_path, withheld):
    async def send(number):
        await store.send("run", f"message {number}")

    class Listening(Flow):
        async def orchestrate(self, context, message):
            heard = []
            for each in context.rounds("round", 3):
                await each.step(self.parts[0], each.number)
                if withheld:  # a block that undoes what was set inside it
                    with context.withhold():
                        heard.append(await context.claim_messages()())
                else:
                    heard.append(await context.claim_messages()())
            return heard

    async with SQLiteStore(tmp_path / "runs.db") as store:
        for _ in range(2):
            result = await Listening([send]).call("x", store=store, run_id="run")
            assert result.output == [["message 1"], ["message 2"], ["message 3"]]
