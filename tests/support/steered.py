"""Flows that are sent messages at random, and killed at each point in turn.

`python -m tests.support.steered FOLDER BACKEND loops|desk` prints the log of each as JSON.
"""

import random
import sys

from loopwright import (
    CycleFlow,
    Guard,
    HandoffFlow,
    LLMAgent,
    SequentialFlow,
    Verdict,
    current_cycle,
)
from loopwright.testing import ScriptedModel, tool_call
from tests.support import crashing


class SteeredLife(crashing.Life):
    messages_left = 100

    def __init__(self, folder, fatal):
        super().__init__(folder, fatal)
        self.chance = random.Random(f"{folder.name} {fatal}")

    async def moment(self):
        if self.chance.random() < 0.3 and self.messages_left:
            self.messages_left -= 1
            await self.store.send("run", text := f"<{self.chance.getrandbits(32)}>")
            self.log("sent", text)

    async def append(self, lease, entries):
        await self.moment()
        return await super().append(lease, entries)

    async def seen(self, *what):
        self.log(*what)
        await self.moment()
        self.point()

    async def write(self, feedback):
        await self.seen("cycle", current_cycle().number, current_cycle().sent)
        return f"{current_cycle().draft or ''} {feedback}"

    async def reply(self, request):
        await self.seen("request", [message.text for message in request.messages])
        return tool_call("look") if len(request.messages) < 6 else "Answered."

    async def look(self) -> str:
        await self.seen("tool")
        return "looked"

    async def run(self):
        cycle = CycleFlow([self.write], observer=lambda _: Verdict(False, "More."), cycles=3)
        agent = LLMAgent(name="agent", model=ScriptedModel(self.reply), tools=[self.look])
        flow = SequentialFlow([cycle, agent], keep_going=True)
        result = await flow.call("go", store=self, run_id="run")
        conversation = [message.text for message in result.steps[1].state.messages]
        self.log("result", conversation, result.unread)


class DeskLife(SteeredLife):
    """A guarded handoff on a stored memory. Each reply has a secret, which the guard masks."""

    messages_left = 2  # each brings a check and a turn, and so more moments to send at

    async def triage(self, request):
        await self.seen("triage")
        return tool_call("transfer_to_billing")

    async def billing(self, request):
        await self.seen("billing")
        has_looked = any(message.text == "looked" for message in request.messages)
        return "It is SECRET." if has_looked else tool_call("look")

    async def mask(self, text):
        await self.seen("check")
        return text.replace("SECRET", "####")

    async def run(self):
        triage = LLMAgent(name="triage", model=ScriptedModel(self.triage))
        billing = LLMAgent(name="billing", model=ScriptedModel(self.billing), tools=[self.look])
        desk = Guard(HandoffFlow([triage, billing]), input=[self.mask], output=[self.mask])
        memory = self.store.memory("user")
        self.log("found", [entry.message.text for entry in await memory.transcript()])
        result = await desk.call(
            "my SECRET",
            store=self,
            run_id="run",
            memory=memory,
            on_event=lambda event: self.log("heard", repr(event)),
        )
        said = [entry.message.text for entry in await memory.transcript()]
        self.log("result", result.output, said, result.unread)


if __name__ == "__main__":
    crashing.main({"loops": SteeredLife, "desk": DeskLife}[sys.argv[3]])
