"""Find a loop that is as good as the one you have, and much cheaper.

    python tuning.py --html tuning.html

The loop multiplies two numbers with a large model. Its critic checks the product by its remainder
after division by 997, which catches nearly every slip. `tune` tries fewer cycles, smaller models,
and a rival that asks the large model only when the small one has failed. It then tests the winner
on rows that the search never saw. No key is needed: the models are stand-ins, whose skill and
prices are made up.
"""

import argparse
import random
import re

import anyio

from loopwright import CycleFlow, Escalate, Verdict, Writer, current_cycle, report
from loopwright.datasets import tune
from loopwright.testing import ScriptedModel

FACTORS = re.compile(r"(\d+) times (\d+)")


def product_in(text: str) -> int:
    a, b = FACTORS.search(text).groups()
    return int(a) * int(b)


def stand_in(name: str, skill: float, price: tuple[float, float]) -> ScriptedModel:
    """Return a model that is beaten by the hardest tasks, and sometimes slips on the others."""

    def reply(request) -> str:
        text = request.messages[-1].text
        product, dice = product_in(text), random.Random(f"{name} {text}")
        is_right = random.Random(product).random() < skill and dice.random() < 0.9
        return str(product if is_right else product + dice.randint(1, 999))

    return ScriptedModel(reply, name=name, price=price)


small = stand_in("small", 0.88, (0.2, 0.8))
medium = stand_in("medium", 0.92, (3, 12))
large = stand_in("large", 0.97, (15, 60))


def writer(model: ScriptedModel) -> Writer:
    rules = "Multiply the two numbers, digit by digit, and check each carry before you go on. "
    return Writer(model=model, system_prompt=rules + "Reply with the product alone, in digits.")


async def critic(draft: str) -> Verdict:
    is_plausible = int(draft) % 997 == product_in(current_cycle().task) % 997
    return Verdict(is_plausible, "The remainder by 997 is wrong. Multiply again.", is_plausible * 1)


async def score(output: str, row: dict) -> bool:
    return int(output) == row["answer"]


def tasks(count: int):
    dice = random.Random(0)
    for _ in range(count):
        a, b = dice.randint(100, 9999), dice.randint(100, 9999)
        yield {"question": f"What is {a} times {b}?", "answer": a * b}


solve = CycleFlow([writer(large)], observer=critic, cycles=6, name="solve")
ladder = Escalate([writer(model) for model in (small, large)])
small_first = CycleFlow([ladder], observer=critic, cycles=6, name="small_first")


async def main(arguments: list[str] | None = None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=800, help="default: 800")
    parser.add_argument("--html", help="a file for the report")
    args = parser.parse_args(arguments)
    tuning = await tune(
        solve,
        tasks(args.rows),
        message="question",
        scorer=score,
        goal="cheapest",
        space={"cycles": [1, 2, 3, 4, 6], "writer.model": [small, medium, large]},
        rivals={"small first": small_first},
    )
    print(tuning)
    if args.html:
        report(tuning, args.html)
    return tuning


if __name__ == "__main__":
    anyio.run(main)
