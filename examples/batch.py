"""Refine every document in a folder under one budget, into a table with the cost of each.

    python batch.py notes/ refined.csv --usd 0.50 --model openai/gpt-5.6-luna

It reads the .txt and .md files. Run it again to go on where the money ran out, or after editing a
document: only what is missing or changed is paid for. With no model, a stand-in with a made-up
price strikes out filler words.
"""

import argparse
import re
import sys
from pathlib import Path

import anyio

from loopwright import (
    Budget,
    Critic,
    CycleFlow,
    LoopwrightError,
    Panel,
    Verdict,
    Writer,
    current_cycle,
)
from loopwright.datasets import BatchSummary, run_rows
from loopwright.models import LiteLLMModel
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel

FILLER = re.compile(r"\b(really|very|basically|actually) ")


def is_tight(draft: str) -> Verdict:
    fillers = FILLER.findall(draft)
    return Verdict(not fillers, f"Cut these words: {', '.join(fillers)}." if fillers else "")


def build(model) -> CycleFlow:
    prompt = "Tighten the user's text and keep its meaning. Reply with the text alone."
    writer = Writer(model=model, system_prompt=prompt)
    criteria = ["It says all that the text in the task says."]
    critic = Critic(model=model, criteria=criteria)
    observer = Panel([is_tight, critic], short_circuit=True)  # the free check comes first
    return CycleFlow([writer], observer=observer, cycles=3, name="refine")


async def refine_all(flow, paths: list[Path], out: Path, usd: float) -> BatchSummary:
    def read(row: dict) -> str:  # if this raises, only that document fails
        if not (text := Path(row["path"]).read_text(encoding="utf-8-sig")).strip():
            raise ValueError("the file is empty")
        return text

    rows = ({"name": path.name, "path": str(path)} for path in paths)
    # The store keeps each finished request, so a document that was cut short goes on from there.
    async with SQLiteStore(out.with_suffix(".db")) as store:
        return await run_rows(
            flow, rows, message=read, key="name", out=out, store=store, budget=Budget(usd=usd)
        )


def stand_in(request) -> str | dict:
    """Play a critic who approves, and a writer who cuts one filler at first and then the rest."""
    if request.output_schema:
        return {"criterion_1": {"reasons": "Nothing is lost.", "passed": True}}
    cycle = current_cycle()
    return FILLER.sub("", cycle.task, count=1 if cycle.number == 1 else 0)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="a folder of .txt and .md files")
    parser.add_argument("out", type=Path, help="a .csv or .jsonl file for the results")
    parser.add_argument("--usd", type=float, default=0.5, help="for all of them; default: 0.50")
    parser.add_argument("--model", help="a litellm name, such as openai/gpt-5.6-luna")
    parser.add_argument("--api-base", help="the URL of your own server for that model")
    parser.add_argument("--price", type=float, nargs=2, help="USD per million tokens: in, out")
    args = parser.parse_args(arguments)
    paths = sorted(path for suffix in ("txt", "md") for path in args.source.glob(f"*.{suffix}"))
    if not paths:
        parser.error(f"there is no .txt or .md file in {str(args.source)!r}")
    if args.api_base and not args.model:
        parser.error("--api-base needs --model")

    try:
        if args.model:
            model = LiteLLMModel(args.model, api_base=args.api_base, price=args.price)
        else:
            model = ScriptedModel(stand_in, price=args.price or (2.5, 10))
        summary = anyio.run(refine_all, build(model), paths, args.out, args.usd)
    except (LoopwrightError, OSError) as error:
        sys.exit(str(error))
    for name, error in summary.errors.items():
        print(f"{name!r}: {error!r}")  # quoted, since a terminal would obey escape codes in them
    print(summary)
    return 0 if summary.completed == len(paths) else 1


if __name__ == "__main__":
    sys.exit(main())
