import html
import random
import re
from functools import partial

import anyio
import pytest

from loopwright import Result, Usage, report
from loopwright.datasets import evaluate
from tests.support import browser
from tests.support.trajectories import itself, script, scripted_loop

pytestmark = pytest.mark.filterwarnings("ignore::loopwright.LoopwrightWarning")
AWKWARD = "<img src=x onerror=alert(1)> \x1b[2J"


def evaluated(rows, flows=None, **options):
    flows = flows or scripted_loop(len(rows[0]["drafts"]))
    return anyio.run(partial(evaluate, flows, rows, scorer=itself, **options))


def headline(evaluation):
    return html.unescape(re.search('<h1 class="answer">(.*?)</h1>', report(evaluation))[1])


async def flat(_):
    return Result(0, usage=Usage(1, 1, 0, 1, 0.04))


@pytest.mark.parametrize(
    ("rows", "answer"),
    [
        (
            [script(0, 1, 1, 1)] * 10,
            "Revising lifts loop from 0.0% to 100.0% by cycle 2; there is no clear gain in cycles "
            "3 to 4, for 100% more cost.",
        ),
        ([script(0, 0, 1)] * 10, "Revising lifts loop from 0.0% to 100.0% by cycle 3, the last"),
        (
            [script(0, 1, 0)] * 10,
            "Revising lifts loop from 0.0% to 100.0% by cycle 2; it then falls",
        ),
        (
            [script(0, 1, 1)] + [script(0, 0, 1)] * 5 + [script(0, 0, 0)] * 4,
            "Revising lifts loop from 0.0% to 60.0% by cycle 3, the last that ran.",
        ),
        ([script(7, 2.5)] * 10, "Revising makes loop worse: its score falls from 7 to 2.5"),
        ([script(1, 1)] * 10, "Revising changed no row's score in loop: it is 100.0%."),
        (
            [script(0, 1)] * 3 + [script(1, 1)] * 7,
            "10 rows cannot tell whether revising helps loop: its score goes from 70.0% to 100.0%",
        ),
        ([script(3, 9)], "1 row cannot tell"),
        ([script(1)] * 20, "loop scores 100.0% (95% interval 83.9% to 100.0%)."),
    ],
)
def test_the_page_opens_with_the_answer(rows, answer):
    assert headline(evaluated(rows)).startswith(answer)


def test_noise_is_seldom_called_a_gain():
    chance, claims = random.Random(0), 0
    for _ in range(30):
        rows = [script(*(chance.random() for _ in range(4))) for _ in range(10)]
        claims += "cannot tell" not in str(evaluated(rows))
    assert claims <= 4


def test_flows_are_compared_at_equal_cost_or_the_page_says_why_not():
    rows = [script(0, 1, 1)] * 10
    found = evaluated(rows, {"flat": flat, "loop": scripted_loop(3)})
    assert headline(found) == "loop scores best, 100.0%, clearly above flat."
    assert "At equal cost, flat loses to loop capped at 2 cycles: -100.0 points" in report(found)
    found = report(evaluated(rows[:3], {"flat": flat, "free": lambda _: 1}))
    assert "As they ran, 3 rows cannot tell flat from free" in found
    assert "The costs are not matched: flat costs more, and has no loop to cap." in found


def test_an_observer_that_flatters_is_pointed_out():
    text = str(evaluated([script(0, 0, approved=2, ratings=[2, 9])] * 5))
    assert "approved 5 rows that the scorer failed" in text
    assert "may flatter: after cycle 1 its own score rises from 2 to 9" in text


def test_rows_that_got_worse_show_their_diffs_and_text_stays_text(tmp_path):
    rows = [
        script("1 the answer is four", f"0 the answer is {AWKWARD}") | {"id": AWKWARD},
        script("0 no", "1 yes") | {"id": "better"},
        script("0 no", "error") | {"id": "broken"},
    ]
    evaluation = evaluated(rows, {AWKWARD: scripted_loop(2)}, key="id")
    page = report(evaluation, tmp_path / "eval.html")
    assert (tmp_path / "eval.html").read_text(encoding="utf-8") == page
    assert "1 row got worse" in page and "<del>1 the answer is four</del>" in page
    assert "<td>row broken</td>" in page and "no more drafts" in page
    assert "<img" not in page and "\x1b" not in page and "better" not in page
    assert evaluation._repr_html_().startswith("<iframe sandbox")


def test_each_of_many_flows_has_a_colour_and_the_page_needs_no_inline_style_or_script():
    flows = {f"f{n}": scripted_loop(1 + n % 2) for n in range(80)}
    page = report(evaluated([script(1, 0), script(0, 0, approved=1)], flows))
    ranking = page[page.index("80 flows, best first") : page.index("</table>")]
    assert len(set(re.findall('color="(#[0-9a-f]{6})"', ranking))) == 80
    assert not re.search(r"<[^>]* (style|on\w+)=|<script", page)


def test_failures_false_approvals_and_the_observers_record_are_listed():
    rows = [script("0 sly", approved=1), script("0 plain"), script(1, approved=1)]
    text = " ".join(re.sub("<[^>]*>", " ", report(evaluated(rows))).split())
    assert "1 row approved, and failed by the scorer 1 0% 0 sly" in text
    assert "1 other row did not pass 2 0% 0 plain" in text
    assert "scorer passed scorer failed approved 1 1 not approved 0 1" in text


@pytest.fixture(scope="module")
def page():
    chance = random.Random(0)

    def row():
        drafts = [f"{int(chance.random() < p)} {'long' * 100} {AWKWARD}" for p in (0.4, 0.6, 0.6)]
        return script(*drafts, ratings=[3, 6, 9])

    return report(evaluated([row() for _ in range(5000)], {"loop": scripted_loop(3), "b": flat}))


@pytest.mark.browser
@pytest.mark.parametrize("width", [1200, 500])
def test_five_thousand_rows_in_a_browser(page, tmp_path, width):
    assert len(page) < 400_000
    found = browser.evaluate(
        tmp_path,
        re.sub("<meta http-equiv[^>]*>", "", page),  # or it would block the probe
        """
        const all = selector => [...document.querySelectorAll(selector)];
        const box = each => each.getBoundingClientRect();
        const inside = (a, b) => a.left >= b.left && a.right <= b.right && a.top >= b.top;
        return {
            charts: all("svg.chart").filter(each => box(each).width > 350).length,
            stray: all(".chart text, .chart circle")
                .filter(e => !inside(box(e), box(e.closest("svg")))).length,
            setbacks: [all("details.setback").length, all("details.setback[open]").length],
            loaded: all("img, link, iframe, [src], [href]").length,
            overflow: document.documentElement.scrollWidth > innerWidth,
        };
        """,
        f"--window-size={width},900",
    )
    assert found == {"charts": 2, "stray": 0, "setbacks": [50, 3], "loaded": 0, "overflow": False}
