import html
import math
import random
import re
import time

import anyio
import pytest
from jinja2 import DictLoader

from loopwright import (
    ConfigError,
    CycleFlow,
    LLMAgent,
    MapFlow,
    Paused,
    SequentialFlow,
    UnknownRunError,
    as_agent,
    ask,
    partial_result,
    read_result,
    report,
    report_templates,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.support.browser import evaluate
from tests.support.viewed import AWKWARD, named, refine

pytestmark = pytest.mark.anyio


def words(page):
    body = page.partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def without_times(page):
    return re.sub(r"[\d.]+ m?s\b", "T", words(page))


@pytest.fixture
async def store(empty_store_file):
    async with SQLiteStore(empty_store_file) as store:
        yield store


async def test_it_says_whether_later_cycles_helped_and_what_they_cost(tmp_path):
    flow = SequentialFlow([refine(), named("publish")], name="release")
    page = report(await flow.call("go"), tmp_path / "run.html")
    assert (tmp_path / "run.html").read_text(encoding="utf-8") == page
    text = without_times(page)
    assert "release incomplete in refine, the limit of 3 cycles was reached" in text
    assert "The score rose from 0.4 to 0.9 in cycle 2, for a further $0.0110 and T." in text
    assert "1 later cycle did not beat it, and took $0.0110 and T." in text
    assert "refine/writer 3 T 3 300 30 $0.0300 refine/critic 3 T 3 30 3 $0.0030" in text
    assert re.search("a <del>red</del><ins>quick</ins> fox.{,80}advice 2", page)
    heights = [float(y) for y in re.findall(r'<circle[^>]* cy="([^"]*)"', page)]
    assert heights[1] < heights[2] < heights[0]


async def test_without_scores_it_says_when_the_draft_last_changed():
    flow = CycleFlow([as_agent(lambda text: (text + "!")[:3], blocking=False)], cycles=5)
    text = without_times(report(await flow.call("a")))
    assert "The draft last changed in cycle 2, for a further T. 3 later cycles changed" in text
    assert text.count("The draft did not change.") == 3


@pytest.mark.parametrize("scores", [(1, 1, 1), (None, -math.inf, 2), (0, None, -3)])
async def test_odd_scores_are_plotted(scores):
    page = report(await refine(scores).call("go"))
    points = re.search(r'points="([^"]*)"', page)[1].replace(",", " ").split()
    assert points
    assert all(0 < float(number) < 1100 for number in points)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_diff_holds_both_drafts():
    dice = random.Random(7)
    for _ in range(60):
        pieces = ["one", "two", " ", " ", "\n", "<", "語"]
        old = dice.choices(pieces, k=dice.randrange(1, 40))
        new = [dice.choice(pieces) if dice.random() < 0.2 else piece for piece in old] + ["."]
        drafts = "".join(old), "".join(new)
        page = report(await refine((1, 2), drafts).call("go"))
        diff = re.findall(r'<div class="text draft">(.*?)</div><aside>', page, re.DOTALL)[1]
        for draft, other in zip(drafts, ("ins", "del"), strict=True):
            kept = re.sub(rf"<({other}|summary)>.*?</\1>", "", diff, flags=re.DOTALL)
            assert html.unescape(re.sub("<[^>]*>", "", kept)) == draft


async def test_an_unknown_price_is_not_shown_as_free():
    result = await LLMAgent(name="bot", model=ScriptedModel(["Hi"])).call("go")
    assert "cost unknown" in words(report(result))
    assert "$0" not in words(report(result))


async def test_a_failed_run_shows_its_error_and_its_work_so_far():
    with pytest.raises(IndexError) as caught:
        await refine(drafts=["only one"]).call("go")
    text = words(report(partial_result(caught.value)))
    assert "failed IndexError: list index out of range (in refine/cycle 2/writer)" in text
    assert "failures 1" in text
    assert "later cycle" not in text
    assert "It ended before there was a draft." in text
    assert text.endswith("Work so far only one")


async def test_a_long_loop_says_what_it_no_longer_has():
    step = as_agent(lambda n: n + 1, blocking=False)
    text = words(report(await CycleFlow([step, step, step], cycles=700).call(0)))
    assert "were not kept in memory" in text
    assert "cycles not shown here" in text
    assert "Cycle 700" in text


async def test_a_stored_run_gives_the_same_report(store):
    flow = SequentialFlow([refine(), named("publish")])
    live = await flow.call("go", store=store, run_id="job")
    stored = await read_result("job", store=store)
    assert (stored.output, stored.usage) == (live.output, live.usage)
    assert without_times(report(stored)) == without_times(report(live))
    with pytest.raises(UnknownRunError):
        await read_result("other", store=store)


async def test_a_pause_shows_its_question_and_a_long_wait_is_drawn_shorter(store, monkeypatch):
    flow = SequentialFlow([refine(), ask], keep_going=True)
    with pytest.raises(Paused) as caught:
        await flow.call("go", store=store, run_id="job")
    key = caught.value.questions[0].id
    text = words(report(await read_result("job", store=store)))
    assert f"paused run job waiting for 1 answer {key}: a quick dog" in text

    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 86_400)
    await flow.resume("job", store=store, answers={key: "yes"})
    page = report(await read_result("job", store=store))
    assert "Waiting for answers took 24 h 0 min" in page
    left = re.findall(r'<rect x="([\d.]+)%', page)[-1]
    assert float(left) > 1


@pytest.mark.parametrize("pauses", [False, True])
async def test_a_resumed_result_shows_the_recorded_times(store, pauses):
    async def slow(text):
        await anyio.sleep(0.05)
        return text

    def times(result):
        rows = re.findall(r"cycle \d slow ([\d.]+) (m?s)", words(report(result)))
        return [float(number) / (1000 if unit == "ms" else 1) for number, unit in rows]

    flow = SequentialFlow([CycleFlow([slow], cycles=2), ask if pauses else str])
    answers = {}
    try:
        await flow.call("go", store=store, run_id="job")
    except Paused as pause:
        answers[pause.questions[0].id] = "yes"
    resumed = await flow.resume("job", store=store, answers=answers)
    recorded = times(await read_result("job", store=store))
    assert times(resumed) == recorded and len(recorded) == 2 and min(recorded) >= 0.05
    total, unit = re.search(r"time ([\d.]+) (m?s)", words(report(resumed))).groups()
    assert unit == "s" or float(total) >= 100


async def test_text_stays_text():
    flow = as_agent(refine((1, 2), ["</style>" + AWKWARD, AWKWARD + "</div>"]), name="<i>x</title>")
    page = report(await flow.call("go"))
    assert not any(bad in page for bad in ("<img", "<i>x", "\x1b", "\u202e", "\ud800"))
    assert '[bold]x[/] <img src=x> & "q" \\x1b[2J' in words(page)


def test_what_is_no_result_is_refused():
    with pytest.raises(ConfigError, match="read_result"):
        report("job-42")


@pytest.mark.browser
def test_a_browser_shows_diffs_beside_feedback_and_loads_nothing(tmp_path):
    page = report(refine(drafts=["a red fox", "a quick fox", AWKWARD]).call_sync("go"))
    assert "default-src 'none'" in page
    found = evaluate(
        tmp_path,
        re.sub("<meta http-equiv[^>]*>", "", page),  # or it would block the probe
        """
        const all = selector => [...document.querySelectorAll(selector)];
        const box = selector => all(selector)[1].getBoundingClientRect();
        return {
            beside: box(".cycle aside").left >= box(".cycle .draft").right,
            added: all("ins").map(each => each.innerText),
            points: all("circle").filter(each => each.getBoundingClientRect().width > 5).length,
            loaded: all("img, link, iframe, [src], [href]").length,
            scripts: document.scripts.length,
            overflow: document.documentElement.scrollWidth > innerWidth,
        };
        """,
    )
    assert found.pop("added")[1].startswith("[bold]x[/] <img src=x>")
    assert found == {"beside": True, "points": 3, "loaded": 0, "scripts": 1, "overflow": False}


@pytest.mark.browser
def test_five_thousand_steps_open_as_a_short_page_that_reaches_each_one(tmp_path):
    step = as_agent(
        lambda n: f"reply {n} " + "word " * 2000 * (n != 4321 or 1 // 0), blocking=False
    )
    result = MapFlow(step, errors="collect").call_sync(range(5000))
    page = report(result)
    assert len(page) < 8_000_000
    found = evaluate(
        tmp_path,
        re.sub("<meta http-equiv[^>]*>", "", page),
        """
        const rows = () => [...document.querySelectorAll("summary.row")];
        const shown = () => rows().filter(row => row.checkVisibility()).length;
        const before = shown(), failed = document.querySelectorAll("summary.failed");
        failed.forEach(row => row.click());
        return [rows().length, before, shown(), failed[1].parentElement.innerText];
        """,
    )
    assert found[:3] == [5051, 51, 151]
    assert "item 4322" in found[3]
    assert "ZeroDivisionError" in found[3]


def looks_up(replies):
    def look_up(order: str) -> str:
        """Find an order."""
        return "shipped"

    model = ScriptedModel(replies, name="small")
    return LLMAgent(name="bot", model=model, system_prompt="Be <b>kind.", tools=[look_up])


async def test_it_shows_each_request_as_sent_and_a_tools_arguments():
    result = await looks_up([tool_call("look_up", order="A-1"), "It has left."]).call("Where?")
    text = words(report(result))
    assert "Request of bot to small, 1 message system Be <b>kind. user Where? tools look_up" in text
    assert 'assistant look_up { "order": "A-1" } tool shipped' in text
    assert 'Arguments { "order": "A-1" } Result shipped' in text


async def test_a_request_is_shown_whole_or_said_to_be_left_out():
    long = "word " * 300_000 + "end"
    page = report(await looks_up([tool_call("look_up", order="A-1"), "It has left."]).call(long))
    assert page.count(long) == 1
    assert page.count("left out of this page for size") == 1


async def test_a_page_of_ones_own_draws_a_run_with_no_inline_style():
    own = '{% from "run_macros.html" import run %}<h1>{{ title }}</h1>{{ run(result) }}'
    template = report_templates(DictLoader({"own.html": own})).get_template("own.html")
    result = await refine().call("go")
    page = template.render(title="<Mine>", result=result)
    assert page.startswith("<h1>&lt;Mine&gt;</h1>")
    assert page.partition("</h1>")[2] in report(result)
    assert "style=" not in page
