"""Make report.png again: python docs/images/make.py

The run is real, and its models are scripted: their words, delays and prices are made up.
It needs Chromium, which scripts/test-views installs.
"""

import sys
import tempfile
from pathlib import Path

from loopwright import CycleFlow, LLMAgent, Verdict, report
from loopwright.testing import ScriptedModel, ScriptedReply

HERE = Path(__file__).resolve().parent
ROUNDS = [
    (
        "Exports are a lot faster in 2.0.\nThe config format has changed.",
        Verdict(False, "How much faster? And say what users must do about the config.", 0.4),
    ),
    (
        "Exports are three times faster in 2.0.\nThe config format has changed: run `app migrate`.",
        Verdict(False, "Good. Say whether old files keep working.", 0.75),
    ),
    (
        "Exports are three times faster in 2.0.\n"
        "The config format has changed: run `app migrate`. Old files work until 3.0.",
        Verdict(False, "Clear and complete. The opening could be warmer.", 0.9),
    ),
    (
        "We are thrilled that exports are three times faster in 2.0!\n"
        "The config format has changed: run `app migrate`. Old files work until 3.0.",
        Verdict(False, "That reads like an advertisement.", 0.7),
    ),
]


def release_notes():
    drafts = ScriptedModel([ScriptedReply(text, delay=1.2) for text, _ in ROUNDS], price=(15, 75))
    verdicts = ScriptedModel([verdict for _, verdict in ROUNDS], price=(15, 75))
    return CycleFlow(
        [LLMAgent(name="writer", model=drafts)],
        observer=LLMAgent(name="critic", model=verdicts, output_type=Verdict),
        cycles=len(ROUNDS),
        returns="best",
        name="refine",
    )


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parent.parent))
    from tests.support.browser import screenshot

    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        report(release_notes().call_sync("Release notes for 2.0"), page)
        screenshot(page, HERE / "report.png", 1100, 912)
