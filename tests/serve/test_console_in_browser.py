"""`loopwright ui` on the tour's store, as people use it in Chromium."""

import re
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import anyio
import httpx
import pytest

from loopwright import LLMAgent, Paused, ask_first
from loopwright.stores import SQLiteStore, read_run
from loopwright.testing import ScriptedModel, tool_call
from tests.support.browser import driven_chromium
from tests.support.console import TOUR, console_command, fill_for_the_tour

pytestmark = [pytest.mark.anyio, pytest.mark.browser]

# The tour's flows, with a loop that waits before a cycle while there is a file that says so.
APP = f"""
import sys; sys.path.insert(0, {str(TOUR.parent)!r})
import anyio, tour
from loopwright import current_cycle
from tour import critic, notes, support, waves

async def hold(*_):
    while await anyio.Path(f"hold {{current_cycle().number}}").exists():
        await anyio.sleep(0.05)

tour.pace = 0.1
notes.hook(before_cycle=hold)
"""

# A service that the console has no code of. It stays alive until its refund has been decided.
OTHER_PROCESS = """
import sys, anyio
from app import support
from loopwright import as_agent, supervise
from loopwright.stores import SQLiteStore

async def main(order):
    shop, store = as_agent(support, name="shop"), SQLiteStore("runs.db")
    await shop.submit(f"Order {order}: It cost 90.", store=store, run_id=order)
    while (await store.run(order)).status != "finished":
        await supervise([shop], store=store, once=True)
        await anyio.sleep(0.1)
    print(await shop.resume(order, store=store))

anyio.run(main, sys.argv[1])
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    fill_for_the_tour(folder := tmp_path_factory.mktemp("tour"), rows=8)
    (folder / "app.py").write_text(APP)
    return folder


@pytest.fixture
def folder(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "tour")


@asynccontextmanager
async def new_page(**settings):
    """Yield a page on which no script may fail, no policy be broken, and no other host be asked."""
    problems = []
    async with driven_chromium() as browser:
        page = await browser.new_page(**settings)
        page.set_default_timeout(40_000)
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda said: "Policy" in said.text and problems.append(said.text))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or problems.append(sent.url))
        yield page
    assert problems == []


async def click(within, name, role="button"):
    await within.get_by_role(role, name=name).first.click()


async def sees(within, text):
    await within.get_by_text(text).first.wait_for()


async def go_to(page, section):
    await click(page.get_by_label("Console"), section, "link")


async def start_a_loop_and_watch(page, folder):
    (folder / "hold 2").touch()
    (folder / "hold 3").touch()
    await go_to(page, "Runs")
    await page.get_by_label("Message").fill("Announce 2.1.")
    await page.locator("select[name=flow]").select_option("release-notes")
    await click(page, "Start")
    await page.locator("#cycle-1 .draft").wait_for()  # a request shows before its reply has come
    await page.locator("#cycle-1 .request summary").first.click()
    await page.get_by_label("A message to steer it").fill("half typed")
    await page.evaluate("window.isTheSamePage = true")
    assert await page.locator(".cycle .draft").count() == 1
    (folder / "hold 2").unlink()
    await page.locator("#cycle-2").wait_for()
    assert await page.evaluate("document.activeElement.value") == "half typed"
    assert await page.locator(".status.running").count() == 1
    (folder / "hold 3").unlink()
    await sees(page, "the observer's verdict was done after 3 cycles")
    assert await page.evaluate("window.isTheSamePage")
    assert await page.locator("#cycle-1 .prompt").first.is_visible()
    assert await page.locator("#cycle-2 ins").all_inner_texts() == [": run `app migrate`"]
    return page.url.partition("id=")[2]


async def read_the_prompt_of_cycle_2(page, folder, run_id):
    await page.locator("#cycle-2 .request summary").first.click()
    shown = await page.locator("#cycle-2 .prompt").first.locator(".text").all_inner_texts()
    async with SQLiteStore(folder / "runs.db") as store:
        requests = (await read_run(run_id, store=store)).requests
    [sent] = [each for each in requests if each.path.endswith("cycle 2/writer")]
    assert shown == [sent.system, sent.messages[0].text]
    assert "Announce 2.1." in shown[1] and "Name the command" in shown[1]


async def change_it_fork_and_compare(page):
    await click(page.locator("#cycle-2"), "Fork from here", "link")
    await page.get_by_label("writer.system_prompt").fill("Be formal.")
    await page.get_by_role("textbox", name="cycles", exact=True).fill("a few")
    await click(page, "Fork and compare")
    await sees(page.get_by_role("alert"), "cycles takes a number")
    await page.get_by_role("textbox", name="cycles", exact=True).fill("5")
    await click(page, "Fork and compare")
    await sees(page, "the observer's verdict was done after 2 cycles")
    original, fork = await page.locator(".paired [data-key='2'] .side").all()
    assert "score 0.667" in await original.inner_text()
    assert "remain supported" in await fork.inner_text()
    assert (await original.bounding_box())["y"] == (await fork.bounding_box())["y"]
    assert await page.locator("[data-key=changes] ins").all_inner_texts() == ["Be formal."]


async def edit_and_approve_a_refund(page, folder, order):
    await go_to(page, "Inbox")
    words = [sys.executable, "-c", OTHER_PROCESS, order]
    with subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, text=True) as other:
        try:
            card = page.locator(".question", has_text=order)
            await card.get_by_label("amount").fill("55")
            await click(card, "Approve")
            await click(page, "See the run", "link")
            await sees(page.locator("[data-key=output]"), f"Refunded 55.00 on order {order}.")
            await sees(page, "ann answered")
            assert other.communicate(timeout=30)[0].startswith(f"Refunded 55.00 on order {order}.")
        finally:
            other.kill()


async def go_from_a_failed_row_to_its_run(page):
    await go_to(page, "Evaluations")
    await click(page, "monday.json", "link")
    await click(page.get_by_label("Rows to show"), "failed", "link")
    await page.wait_for_url("**show=failed*")
    row = page.locator("tbody tr").first
    formula = await row.locator(".whole span").inner_text()
    assert await row.locator(".pill.failed").count() == 1
    await click(row, "Its run", "link")
    output = await page.locator("[data-key=output] .draft").inner_text()
    assert " ".join(output.split()).startswith(formula.removesuffix("…"))


async def test_the_whole_tour_and_all_of_it_again_after_a_restart(folder):
    port, runs = 0, []
    async with new_page() as page:
        for order in ("A-7", "A-8"):
            with console_command(folder, "app.py", port=port) as (link, _):
                port = urlsplit(link).port
                await page.goto(link)
                assert "token" not in page.url
                offered = await page.locator("select[name=flow] option").all_inner_texts()
                assert offered == ["release-notes", "support", "refine"]  # and not their parts
                for run_id in runs:  # what was sent before the restart is still there
                    await page.goto(f"{page.url}run?id={run_id}")
                    await read_the_prompt_of_cycle_2(page, folder, run_id)
                    await change_it_fork_and_compare(page)
                runs.append(await start_a_loop_and_watch(page, folder))
                await read_the_prompt_of_cycle_2(page, folder, runs[-1])
                await change_it_fork_and_compare(page)
                await edit_and_approve_a_refund(page, folder, order)
                await go_from_a_failed_row_to_its_run(page)


async def test_a_page_says_when_the_console_is_killed_and_the_run_goes_on_after_it(folder):
    (folder / "hold 2").touch()
    async with new_page() as page:
        with console_command(folder, "app.py:notes") as (link, server):
            await page.goto(link)
            await page.get_by_label("Message").fill("Announce 2.1.")
            await page.keyboard.press("Control+Enter")
            await page.locator("#cycle-1").wait_for()
            server.kill()
            await sees(page, "The console cannot be reached.")
        address = page.url
        (folder / "hold 2").unlink()
        with console_command(folder, "app.py:notes", port=urlsplit(link).port) as (link, _):
            await sees(page, "Open the link with the token")
            await page.goto(f"{address}&{urlsplit(link).query}")
            await sees(page, "the observer's verdict was done after 3 cycles")


async def test_keys_reach_a_question_and_a_stale_card_stays_and_says_so(folder):
    with console_command(folder) as (link, _):
        async with new_page() as page, SQLiteStore(folder / "runs.db") as store:
            await page.goto(link)
            for key in ("j", "j", "k", "Enter"):
                await page.keyboard.press(key)
            await page.wait_for_url("**/run?id=notes-2.0")
            await page.keyboard.press("i")
            await page.wait_for_url("**/inbox")
            refund, draft = await store.questions()
            await store.answer(refund.run_id, {refund.id: False}, by="bob")
            card = page.locator(".question.gone")
            await click(card, "Approve")
            await sees(card, "already answered by 'bob'")
            await page.keyboard.press("j")
            for key in ("Tab", "Tab", *"Shorter", "Control+Enter"):
                await page.keyboard.press(key)
            await sees(page, "Nothing is waiting")
            answers = {each.id: each.answer for each in await store.questions(answered=True)}
            assert answers == {refund.id: False, draft.id: "Shorter"}

            await click(page, "See the run", "link")
            await page.get_by_text("Abort", exact=True).click()
            await click(page, "Abort for good")
            await page.locator(".status.aborted").wait_for()


async def test_every_page_fits_a_phone_in_the_dark_and_text_stays_text(folder):
    bad = "</textarea><img src=x onerror=alert(1)><script>alert(2)</script>" + "wide" * 60

    def act(text: str): ...

    model = ScriptedModel([tool_call("act", text=bad)])
    asks = [ask_first("act", editable=True)]
    agent = LLMAgent(model=model, system_prompt=bad, tools=[act], permissions=asks)
    async with SQLiteStore(folder / "runs.db") as store:
        with suppress(Paused):
            await agent.call(bad, store=store, run_id="bad", tags={"note": bad})
    addresses = ["", "run?id=bad", "run?id=notes-2.0", "fork?id=notes-2.0", "run?id=none"]
    addresses += ["compare?a=notes-2.0&b=notes-on-a-budget", "evaluations", "row?name=monday.json"]
    addresses += ["evaluation?name=monday.json", "evaluation?name=monday.json&findings=1"]
    addresses += ["difference?a=monday.json&b=tuesday.json", "inbox"]
    with console_command(folder, "app.py") as (link, _):
        async with new_page(viewport={"width": 360, "height": 700}, color_scheme="dark") as page:
            await page.goto(link)
            for address in addresses:
                await page.goto(link.partition("?")[0] + address)
                found = await page.evaluate(
                    """() => {
                    document.querySelectorAll("details:not(.menu)").forEach(d => d.open = true);
                    return [document.documentElement.scrollWidth - innerWidth,
                            document.querySelectorAll("main :is(img, script)").length,
                            getComputedStyle(document.body).backgroundColor];
                    }"""
                )
                assert found == [0, 0, "rgb(17, 20, 25)"], address
            assert await page.get_by_role("textbox", name="text", exact=True).input_value() == bad


async def test_it_works_with_no_script_and_lets_in_only_its_own_link_and_pages(folder):
    with console_command(folder, TOUR) as (link, _):
        site, _, token = link.partition("?token=")
        async with httpx.AsyncClient(base_url=site, trust_env=False) as client:
            assert (await client.get("inbox")).status_code == 401
            assert (await client.get(link, headers={"host": "site.example"})).status_code == 421
            await client.get(link)
            other_port = {"origin": "http://127.0.0.1:1"}
            assert (await client.post("abort?id=notes-2.0", headers=other_port)).status_code == 403
            assert token not in (await client.get("inbox")).text
        async with new_page(java_script_enabled=False) as page:
            await page.goto(f"{site}run?id=notes-on-a-budget&token={token}")
            await page.get_by_label("Budget in requests").fill("20")
            await click(page, "Resume")
            with anyio.fail_after(60):
                while not re.search("done after 3 cycles", await page.inner_text("main")):
                    await anyio.sleep(0.5)
                    await page.reload()
