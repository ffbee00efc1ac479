import html
import re

import pytest

from loopwright import LoopwrightWarning, Result, Usage, report
from loopwright.datasets import tune
from tests.support.browser import evaluate
from tests.support.one_loop import one_loop
from tests.support.tuned import HINT, World, is_right, rows, task_in

pytestmark = pytest.mark.anyio
MARKUP = "<img src=x onerror=alert(1)>\x1b[2J"


async def crowded(count=80):
    def rival(number):
        async def solve(text):
            is_solved = (task_in(text) * 37 + number) % 100 < 40 + number * 0.7
            return Result(is_solved / (number != 3), usage=Usage(cost=1e-4 * 1.08**number))

        return solve

    rivals = {f"{MARKUP} {number}": rival(number) for number in range(count)}
    with pytest.warns(LoopwrightWarning, match="crashed"):
        return await tune(
            rival(count), rows(40), message="task", scorer=lambda x, _: x, rivals=rivals
        )


@one_loop
async def test_it_opens_with_the_answer_and_shows_the_changes_as_a_diff():
    world = World()
    long = "Add up the numbers that you are given, one column at a time."
    world.flow = world.loop(world.weak).replace({"writer.system_prompt": long})
    space = {"cycles": [1], "writer.system_prompt": [f"{long} {HINT}"]}
    tuning = await tune(world.flow, rows(40), message="task", scorer=is_right, space=space)
    page = report(tuning)
    assert html.unescape(re.search("<h1.*?>(.*?)</h1>", page)[1]) == str(tuning).splitlines()[0]
    assert "<del>3</del> → <ins>1</ins>" in page
    assert re.search(rf"a time\. ?<ins> ?{HINT}</ins>", page)


@one_loop
async def test_every_candidate_is_plotted_and_names_stay_text():
    tuning = await crowded(12)
    page = report(tuning)
    for each in tuning.candidates[1:]:
        assert bool(re.search(rf"<title>[^<]*2J {each.name.split()[-1]}: ", page)) != bool(
            each.error
        )
    assert "ZeroDivisionError" in page
    assert "<img" not in page
    assert "\x1b" not in page + str(tuning)


@pytest.mark.browser
@one_loop
async def test_eighty_candidates_fit_the_page(tmp_path):
    script = """
        const chart = document.querySelector(".chart"), box = chart.getBoundingClientRect();
        const dots = [...chart.querySelectorAll("circle")].map(x => x.getBoundingClientRect());
        return {
            outside: dots.filter(x => x.left < box.left || x.right > box.right).length,
            places: new Set(dots.map(x => Math.round(x.left + x.width / 2))).size,
            wide: document.documentElement.scrollWidth > innerWidth,
        };
    """
    found = evaluate(tmp_path, re.sub("<meta http-equiv.*", "", report(await crowded())), script)
    assert found == {"outside": 0, "places": 80, "wide": False}
