"""A model edits a project until its tests pass, and the best draft is left on disk.

    python code_fixer.py                                          # a sample, with no key
    python code_fixer.py --model anthropic/claude-sonnet-5-5      # the sample, with a model
    python code_fixer.py --model anthropic/claude-sonnet-5-5 path/to/project

With no model, a script stands in for one. It mends one bug, makes things worse, and mends the
other. pytest runs what a model writes with your rights: use a container if you do not trust it.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from loopwright import Budget, CycleFlow, LoopwrightError, Writer
from loopwright.models import LiteLLMModel
from loopwright.observe import Progress
from loopwright.testing import ScriptedModel, tool_call
from loopwright.workspace import Workspace, file_tools, passes

SAMPLE = Path(__file__).with_name("broken_stats")
TASK = "Make the tests pass. Find and read the code, and then edit it. Leave the tests alone."


def fixer(model):
    coder = Writer(name="coder", model=model, tools=file_tools())
    tests = passes("pytest -q --tb=short")
    return CycleFlow([coder], observer=tests, cycles=5, revise="best", returns="best", name="fix")


def scripted_model():
    def edit(old, new):
        return tool_call("edit_file", path="stats/averages.py", old=old, new=new)

    middle = "    return values[middle]"
    even = "    if len(values) % 2 == 0:\n        return mean(values[middle - 1 : middle + 1])\n"
    return ScriptedModel(
        [
            tool_call("read_file", path="stats/averages.py"),
            edit("    middle =", "    values = sorted(values)\n    middle ="),
            "The median now sorts its values.",
            edit("sum(values) / len(values)", "sum(values) // len(values)"),
            "The mean now rounds down.",
            edit(middle, even + middle),
            "The median of an even number of values is now the mean of the middle two.",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("project", nargs="?", help="default: a copy of a sample with two bugs")
    parser.add_argument("--model", help="a name such as anthropic/claude-sonnet-5-5")
    parser.add_argument("--api-base", help="the URL of your own server for that model")
    args = parser.parse_args()
    if args.project and not args.model:
        parser.error("a project of your own needs --model")
    with tempfile.TemporaryDirectory() as scratch:
        project = args.project or shutil.copytree(SAMPLE, Path(scratch, "sample"))
        workspace = Workspace(project, protect=["tests/**", "conftest.py"])
        model = LiteLLMModel(args.model, api_base=args.api_base) if args.model else scripted_model()
        try:
            result = fixer(model).call_sync(
                TASK, workspace=workspace, budget=Budget(requests=50), on_event=Progress()
            )
        except LoopwrightError as error:
            sys.exit(str(error))
    print("Tests that passed in each cycle:", [cycle.score for cycle in result.history])
    print("".join(c if c.isprintable() or c in "\n\t" else "?" for c in result.changes.excerpt()))
    if not result.completed:
        sys.exit(f"The tests still fail, because {result.stopped}. The best draft is kept.")


if __name__ == "__main__":
    main()
