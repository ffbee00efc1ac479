"""Make the pictures of reports and of the console again: python docs/images/make.py

The run is real, and its models are scripted: their words, delays and prices are made up.
It needs Chromium, which scripts/test-views installs.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from loopwright import BestOf, Critic, CycleFlow, Escalate, Writer, report
from loopwright.testing import ScriptedModel, ScriptedReply

HERE = Path(__file__).resolve().parent
TASK = "Write the release notes for 2.0: exports take a third of the time, and the config is new."
# Each criterion, the words that meet it, and the critic's advice if they are missing.
CRITERIA = {
    "It gives figures.": ("three times", "Say how much faster exports are."),
    "It says how to upgrade.": ("migrate", "Name the command that converts the config."),
    "It says what still works.": ("Old files", "Say whether old files keep working."),
}
FIRST = "Exports are three times faster in 2.0.\nThe config format has changed"
SMALL = ["Exports are a lot faster in 2.0.\nThere is a new config.", f"{FIRST}."]
SMALL += [f"{FIRST} for the better.", "Version 2.0 is here, with faster exports!"]
LARGE = [f"{FIRST}: run `app migrate`. Old files work until 3.0."]


def review(request):
    draft = request.messages[0].text.partition("<draft>")[2].partition("</draft>")[0]
    findings = [
        {"reasons": "" if words in draft else advice, "passed": words in draft, "fix": advice}
        for words, advice in CRITERIA.values()
    ]
    return json.dumps({f"criterion_{n}": each for n, each in enumerate(findings, 1)})


def writer(name, drafts, price):
    replies = [ScriptedReply(text, delay=1.2) for text in drafts]
    return Writer(model=ScriptedModel(replies, name=name, price=price))


def release_notes():
    critic = Critic(model=ScriptedModel(review, price=(1, 5)), criteria=list(CRITERIA))
    cheap = BestOf(writer("small", SMALL, (1, 5)), 2, judge=critic)
    step = Escalate([cheap, writer("large", LARGE, (15, 75))])
    return CycleFlow([step], observer=critic, cycles=5, name="refine")


async def picture_the_console(folder):
    from tests.support.browser import driven_chromium
    from tests.support.console import TOUR, console_command, fill_for_the_tour

    fill_for_the_tour(folder, rows=2)
    with console_command(folder, TOUR) as (link, _):
        async with driven_chromium() as browser:
            page = await browser.new_page(viewport={"width": 1100, "height": 1380})
            await page.goto(link.replace("?", "run?id=notes-2.0&"))
            await page.locator("#cycle-2 .request summary").first.click()
            await page.screenshot(path=HERE / "console.png")


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parent.parent))
    from tests.support.browser import screenshot

    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        report(release_notes().call_sync(TASK), page)
        screenshot(page, HERE / "report.png", 1100, 1110)
        example = HERE.parent.parent / "examples" / "overfit.py"
        subprocess.run([sys.executable, example, "--html", page], check=True)
        screenshot(page, HERE / "evaluation.png", 1100, 915)
        subprocess.run([sys.executable, example.with_name("tuning.py"), "--html", page], check=True)
        screenshot(page, HERE / "tuning.png", 1100, 880)
        asyncio.run(picture_the_console(folder))
