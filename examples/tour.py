"""Fill a store for a tour of the console. `make ui` does both of these:

    python examples/tour.py build/tour
    loopwright ui examples/tour.py --store build/tour/runs.db --evaluations build/tour

The runs are real, and their models are scripted: their words, delays and prices are made up. The
writer of `release-notes` obeys one instruction, "Be formal", so add that to its prompt in a fork.
"""

import argparse
import json
import re
from contextlib import suppress
from pathlib import Path

import anyio
import overfit
import refund

from loopwright import (
    Budget,
    Critic,
    CycleFlow,
    LLMAgent,
    Paused,
    ToolError,
    Writer,
    ask_first,
    ask_verdict,
    current_cycle,
    tool,
)
from loopwright.datasets import evaluate
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, ScriptedReply

TASK = "Write the release notes for 2.0: exports take a third of the time, and the config is new."
CASUAL = [
    "Exports are three times faster in 2.0!\nThe config format has changed.",
    "Exports are three times faster in 2.0!\nThe config format has changed: run `app migrate`.",
    "Exports are three times faster in 2.0!\nThe config format has changed: run `app migrate`.\n"
    "Old files keep working until 3.0.",
]
FORMAL = (
    "Exports are three times faster in version 2.0.\n"
    "To convert your configuration, run `app migrate`.\nOld files remain supported until 3.0."
)
# Each criterion, the words that meet it, and the critic's advice if they are missing.
CRITERIA = {
    "It gives figures.": ("three times", "Say how much faster exports are."),
    "It says how to upgrade.": ("migrate", "Name the command that converts the config."),
    "It says what still works.": ("Old files", "Say whether old files keep working."),
}
pace = 1.5  # seconds to a draft, so that there is something to watch


def write(request):
    usual = CASUAL[min(current_cycle().number, len(CASUAL)) - 1]
    return ScriptedReply(FORMAL if "be formal" in request.system.lower() else usual, delay=pace)


def review(request):
    draft = request.messages[0].text.partition("<draft>")[2].partition("</draft>")[0]
    findings = [
        {"reasons": "" if words in draft else advice, "passed": words in draft, "fix": advice}
        for words, advice in CRITERIA.values()
    ]
    reply = json.dumps({f"criterion_{n}": each for n, each in enumerate(findings, 1)})
    return ScriptedReply(reply, delay=pace / 3)


def writer():
    model = ScriptedModel(write, name="large", price=(15, 75))
    return Writer(model=model, system_prompt="You write release notes. Keep them short.")


@tool(at_most_once=True, name="refund")
def pay_back(order: str, amount: float) -> str:
    """Pay an amount back to the customer who placed an order."""
    if not re.fullmatch(r"A-\d+", order):
        raise ToolError("There is no such order.")
    return f"Refunded {amount:.2f} on order {order}."


critic = Critic(model=ScriptedModel(review, name="small", price=(1, 5)), criteria=list(CRITERIA))
notes = CycleFlow([writer()], observer=critic, cycles=5, name="release-notes")
signed_off = CycleFlow([writer()], observer=ask_verdict, cycles=5, name="signed-off")
support = LLMAgent(
    name="support",
    model=ScriptedModel(refund.stand_in, name="small", price=(1, 5)),
    system_prompt="Refund what the customer paid for a faulty item, then say what happened.",
    tools=[pay_back],
    permissions=[ask_first("refund", when=lambda call: call.args["amount"] > 20, editable=True)],
)
waves = overfit.refine


async def fill(folder: Path, rows: int) -> None:
    async with SQLiteStore(folder / "runs.db") as store:
        if await store.runs(limit=1):
            return
        for name, cycles in (("monday", 8), ("tuesday", 3)):
            evaluation = await evaluate(
                {"refine": waves.replace({"cycles": cycles})},
                overfit.signals(rows),
                message="seen",
                key="id",
                scorer=lambda formula, row: overfit.score(formula, row) > 0.6,
                store=store,
            )
            evaluation.save(folder / f"{name}.json")
        acme = {"store": store, "tags": {"tenant": "acme"}}
        await support.call("Order A-1000: The lid is cracked. It cost 12.", **acme)
        await notes.call(TASK, store=store, run_id="notes-on-a-budget", budget=Budget(requests=2))
        with suppress(Paused):
            await support.call("Order A-1001: The kettle arrived broken. It cost 40.", **acme)
        with suppress(Paused):
            await signed_off.call(TASK, store=store)
        await notes.call(TASK, store=store, run_id="notes-2.0")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the store and the evaluations go")
    parser.add_argument("--rows", type=int, default=30, help="of each evaluation; default: 30")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    pace = 0.1
    anyio.run(fill, args.folder, args.rows)
