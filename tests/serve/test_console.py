"""The console's pages and actions, over HTTP. Another file uses them in a browser."""

import html
import json
import re
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

import anyio
import httpx
import pytest
from click.testing import CliRunner
from starlette.applications import Starlette
from starlette.routing import Mount

from loopwright import (
    Budget,
    ConfigError,
    CycleFlow,
    Deny,
    Guard,
    LLMAgent,
    OutcomeUnknown,
    Paused,
    SequentialFlow,
    StoreError,
    Verdict,
    Writer,
    as_agent,
    ask,
    ask_first,
    ask_verdict,
    current_call,
    current_cycle,
    supervise,
    tool,
)
from loopwright.cli import main
from loopwright.datasets import evaluate
from loopwright.serve import console_app
from loopwright.stores import SQLiteStore, read_run
from loopwright.testing import ScriptedModel, tool_call
from loopwright.workspace import file_tools
from tests.support.folders import make
from tests.support.journals import Dying
from tests.support.viewed import AWKWARD, refine

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]
OURS = {"origin": "http://localhost"}


@pytest.fixture
async def store(empty_store_file):
    async with SQLiteStore(empty_store_file) as store:
        yield store


@asynccontextmanager
async def console(store, *flows, identify=lambda _: "ann", **settings):
    """Yield a client of a mounted console. An action returns when its work is done."""
    app = console_app(store, identify=identify, flows=flows, **settings)
    transport = httpx.ASGITransport(Starlette(routes=[Mount("/ops", app)]))
    async with httpx.AsyncClient(
        transport=transport, base_url="http://localhost/ops/", headers=OURS, follow_redirects=True
    ) as client:
        yield client


def words(response):
    body = response.text.partition("<main>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def addresses(response, attribute="href"):
    found = re.findall(rf' {attribute}="/ops/([^"]*)"', response.text)
    return [html.unescape(each) for each in found]


def listed(response):
    return [each.partition("id=")[2] for each in addresses(response) if each.startswith("run?")]


async def every_page(client, *more):
    """Return each page that links lead to, but only a few of those that differ in values alone."""
    pages, waiting, seen = {}, ["", *more], []
    while waiting:
        address = waiting.pop(0)
        kind = re.sub("=[^&]*", "", address)
        if address not in pages and seen.count(kind) < 6 and "." not in kind:
            seen.append(kind)
            pages[address] = response = await client.get(address)
            assert response.status_code == 200, (address, words(response))
            waiting += addresses(response)
    return pages


async def answer(client, **form):
    return await client.post(addresses(await client.get("inbox"), "action")[0], data=form)


async def until_paused(flow, store, message="go", run_id="a", **options):
    with pytest.raises((Paused, OutcomeUnknown)):
        await flow.call(message, store=store, run_id=run_id, **options)


async def output(store, run_id="a"):
    return (await read_run(run_id, store=store)).result.output


def desk(paid, *, order="A-1", **settings):
    def refund(order: str, amount: float) -> str:
        paid.append((order, amount))
        return f"Refunded {amount}."

    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else tool_call("refund", order=order, amount=40)

    asks = [ask_first("refund", **{"editable": True} | settings)]
    return LLMAgent(name="desk", model=ScriptedModel(reply), tools=[refund], permissions=asks)


def echoes_its_prompt(prompt="old"):
    model = ScriptedModel(lambda request: request.system, price=(1, 1))
    writer = Writer(model=model, system_prompt=prompt)
    return CycleFlow([writer], observer=lambda _: Verdict(False, "again"), cycles=3, name="loop")


async def test_runs_are_listed_newest_first_in_pages_with_their_cost_and_filters(store):
    shout = as_agent(str.upper, name="shout")
    for number in range(26):
        await shout.call(
            f"m{number}", store=store, run_id=f"r{number}", tags={"n": str(number % 9)}
        )
    await refine().call("the task", store=store, run_id="loop")
    await until_paused(desk([]), store)
    async with console(store) as client:
        first = await client.get("")
        assert listed(first)[:3] == ["a", "loop", "r25"]
        assert "incomplete refine the task loop $0.0330 just now" in words(first)
        older = next(each for each in addresses(first) if "after=" in each)
        assert listed(await client.get(older)) == ["r2", "r1", "r0"]
        assert listed(await client.get("?flow=refine")) == ["loop"]
        assert listed(await client.get("?status=paused")) == ["a"]
        assert listed(await client.get("?tag=n=8&flow=shout&status=")) == ["r17", "r8"]
        assert "No run matches" in words(await client.get("?flow=other"))


async def test_empty_pages_say_what_to_do(store, tmp_path):
    async with console(store, evaluations=tmp_path) as client:
        assert "No runs yet" in words(await client.get(""))
        assert "ask_first" in words(await client.get("inbox"))
        assert "--save monday.json" in words(await client.get("evaluations"))


async def test_a_flow_is_started_on_text_or_json_with_the_consoles_options(store):
    flow = as_agent(lambda message: [message, current_call().context], name="echo")
    async with console(store, flow, options=lambda info: {"context": info.flow}) as client:
        await client.post("start", data={"flow": "echo", "message": "a\r\n[1]", "usd": "$2"})
        await client.post("start", data={"flow": "echo", "message": "[1]", "json": "on"})
    first, second = [await read_run(each.run_id, store=store) for each in await store.runs()]
    assert (first.result.output, first.budget) == (["a\n[1]", "echo"], Budget(usd=2))
    assert second.result.output == [[1], "echo"]


async def test_without_flows_it_answers_steers_and_aborts_but_starts_nothing(store):
    await until_paused(desk([]), store)
    async with console(store) as client:
        page = await client.get("run?id=a")
        assert not any(each.startswith("fork") for each in addresses(page))
        assert "hurry not yet read" in words(
            await client.post("send?id=a", data={"message": "hurry"})
        )
        await answer(client, choice="yes")
        page = await client.get("run?id=a")
        assert "answered, and waiting to be resumed" in words(page)
        assert "ann answered True" in words(page)
        for action in ("start", "resume?id=a", "fork?id=a"):
            refused = await client.post(action, data={"flow": "desk", "message": "x"})
            assert "does not have the code of 'desk'" in words(refused)
        assert "desk aborted" in words(await client.post("abort?id=a"))
    assert [each.status for each in await store.runs()] == ["aborted"]


@pytest.mark.parametrize(
    ("form", "payments", "said"),
    [
        ({"choice": "yes", '"order"': "A-1", '"amount"': "40"}, [("A-1", 40)], "Refunded 40"),
        (
            {"choice": "yes", '"order"': "7", '"amount"': " 12.5\r\n"},
            [("7", 12.5)],
            "Refunded 12.5",
        ),
        ({"choice": "no", "reason": "Too late."}, [], "Too late."),
    ],
)
@pytest.mark.either_loop
async def test_a_call_is_approved_edited_or_denied(store, form, payments, said):
    flow = desk(paid := [])
    await until_paused(flow, store, "It broke.")
    async with console(store, flow) as client:
        assert "Allow refund? Its task: It broke. order A-1 amount 40" in words(
            await client.get("inbox")
        )
        assert "Your answer is stored." in words(await answer(client, **form))
    assert paid == payments
    assert said in await output(store)
    assert (await store.questions(answered=True))[0].answered_by == "ann"


async def test_an_approver_sees_invisible_characters_and_an_approval_keeps_them(store):
    flow = desk(paid := [], order="A\u200b-1\r\n")
    await until_paused(flow, store)
    async with console(store, flow) as client:
        assert r'order "A\u200b-1\r\n"' in words(await client.get("inbox"))
        await answer(client, **{"choice": "yes", '"order"': r'"A\u200b-1\r\n"', '"amount"': "5"})
    assert paid == [("A\u200b-1\r\n", 5)]


@dataclass
class Address:
    street: str
    number: int
    is_home: bool = False


@pytest.mark.parametrize(
    ("returns", "wrong", "right", "expected"),
    [
        (bool, {}, {"choice": "no"}, False),
        (int, {"value": "1.5"}, {"value": "3"}, 3),
        (float, {"value": "1,5"}, {"value": "1.5"}, 1.5),
        (Literal["red", "7"], {"choice": '"blue"'}, {"choice": '"7"'}, "7"),
        (list[int], {"value": "one"}, {"value": "[1, 2]"}, [1, 2]),
        (
            Address,
            {'"street"': "5", '"number"': "many"},
            {'"street"': "5", '"number"': "6", '"is_home"': "true"},
            {"street": "5", "number": 6, "is_home": True},
        ),
    ],
)
@pytest.mark.either_loop
async def test_a_wrong_answer_changes_nothing_and_a_right_one_has_its_type(
    store, returns, wrong, right, expected
):
    async def asks(_):
        return await ask("Which?", returns)

    await until_paused(as_agent(asks), store)
    async with console(store, asks) as client:
        assert (await answer(client, **wrong)).status_code == 400
        assert await store.questions(answered=True) == []
        await answer(client, **right)
    assert await output(store) == expected


async def test_a_draft_is_in_view_and_an_empty_answer_approves_it(store):
    flow = CycleFlow([str.upper], observer=ask_verdict)
    await until_paused(flow, store, "my draft")
    async with console(store, flow) as client:
        assert "MY DRAFT" in words(await client.get("inbox"))
        await answer(client, value="")
    assert (await read_run("a", store=store)).result.completed


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_edit_of_a_file_is_approved_with_its_diff_in_view(store, tmp_path):
    repo = make(tmp_path / "repo", {"code": "0\n"})
    edit = tool_call("write_file", path="code", content="4\n")
    model = ScriptedModel(lambda request: edit if len(request.messages) == 1 else "Done")
    coder = Writer(model=model, tools=file_tools(), permissions=[ask_first("write_file")])
    flow = CycleFlow([coder], cycles=1)
    await until_paused(flow, store, workspace=repo)
    async with console(store, flow, options={"workspace": repo}) as client:
        assert "<del>-0\n</del><ins>+4\n</ins>" in (await client.get("inbox")).text
        await answer(client, choice="yes")
        page = await client.get("run?id=a")
    assert "1 file changed since the start" in words(page)
    assert "<del>-0\n</del><ins>+4\n</ins>" in page.text
    assert (repo / "code").read_text() == "4\n"


@pytest.mark.parametrize(("form", "expected"), [({"choice": "again"}, 2), ({"value": "9"}, 9)])
async def test_an_unknown_outcome_is_settled(store, form, expected):
    starts = []

    @as_agent(at_most_once=True)
    async def charge(_) -> int:
        starts.append(1)
        return len(starts)

    with pytest.raises(StoreError):
        await charge.call("go", store=Dying(store, 2), run_id="a")
    await supervise([charge], store=store, once=True)
    async with console(store, charge) as client:
        await client.post("resume?id=a")
        assert "Run it again" in words(await client.get("inbox"))
        await answer(client, **form)
    assert await output(store) == expected


@pytest.mark.parametrize(
    ("since", "message"),
    [
        ("answered", "already answered by 'bob'"),
        ("aborted", "abort|no longer"),
        ("expired", "expired"),
    ],
)
async def test_a_stale_approval_gets_a_plain_message_and_changes_nothing(store, since, message):
    flow = desk(paid := [], expires=0.5 if since == "expired" else None)
    await until_paused(flow, store)
    if since == "expired":
        [question] = await store.questions() or [None]
        await anyio.sleep(0.5)
        address = f"answer?id=a&question={question.id if question else 'gone'}"
    else:
        [question] = await store.questions()
        address = f"answer?id=a&question={question.id}"
        await (
            store.abort("a")
            if since == "aborted"
            else store.answer("a", {question.id: False}, by="bob")
        )
    async with console(store, flow) as client:
        refused = await client.post(address, data={"choice": "yes"})
    assert refused.is_client_error and re.search(message, words(refused))
    assert paid == []
    assert True not in [each.answer for each in await store.questions(answered=True)]


async def test_a_resume_changes_only_the_limit_that_was_edited(store):
    flow = echoes_its_prompt()
    await flow.call("go", store=store, run_id="a", budget=Budget(usd=9, requests=1, account="acme"))
    async with console(store, flow) as client:
        assert 'name="requests" value="1"' in (await client.get("run?id=a")).text
        assert "larger budget" in words(await client.post("resume?id=a", data={"requests": "1"}))
        await client.post("resume?id=a", data={"requests": "2"})
    run = await read_run("a", store=store)
    assert (run.result.cycles, run.budget) == (2, Budget(usd=9, requests=2, account="acme"))


async def test_a_fork_takes_only_what_was_edited_and_is_shown_beside_its_original(store):
    flow = echoes_its_prompt("\nold\n")
    await flow.call("go", store=store, run_id="a")
    async with console(store, flow) as client:
        link = [each for each in addresses(await client.get("run?id=a")) if "before=" in each][1]
        page = (await client.get(link)).text
        fields = re.findall(r'<textarea name="([^"]*)"[^>]*>\n([^<]*)', page)
        form = {html.unescape(k): html.unescape(v).replace("\n", "\r\n") for k, v in fields}
        assert 'name="before" list="points" value="cycle 2"' in page
        assert json.dumps("writer.system_prompt") in form
        forked = await client.post(
            "fork?id=a", data=form | {'"patience"': "9", "before": "cycle 2"}
        )
        assert "The two are the same until cycle 2." in words(forked)
        assert "What was changed patience none 9" in words(forked)
    fork = await read_run(forked.url.params["b"], store=store)
    assert (fork.parameters, fork.result.output) == ({"patience": 9}, "\nold\n")


async def test_a_run_says_whether_it_waits_for_a_supervisor_or_could_not_start(store):
    flow = echoes_its_prompt()
    await flow.submit("go", store=store, run_id="a")
    async with console(store, flow, options=lambda _: 1 / 0) as client:
        assert "waiting for a supervisor" in words(await client.get("run?id=a"))
        assert re.search("could not start.*by zero", words(await client.post("resume?id=a")))


async def test_a_fork_repeats_an_approved_effect_only_when_told_to(store):
    flow = SequentialFlow([str.strip, desk(paid := [])], name="shop")
    await flow.call("go", store=store, run_id="a", human=lambda _: True)
    async with console(store, flow) as client:
        assert "could repeat" in words(await client.post("fork?id=a", data={"before": "desk"}))
        assert len(await store.runs()) == 1
        await client.post("fork?id=a", data={"before": "desk", "repeat_effects": "on"})
        await answer(client, choice="yes")
    assert len(paid) == 2


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_long_run_is_read_in_pages_and_a_requests_link_outlasts_them(store):
    model = ScriptedModel(lambda _: f"draft {current_cycle().number}")
    flow = CycleFlow([Writer(model=model)], observer=lambda _: Verdict(False, "no"), cycles=130)
    await flow.call("go", store=store, run_id="a")
    async with console(store) as client:
        assert "Cycles 111 to 130 of 130." in words(await client.get("run?id=a"))
        early = await client.get("run?id=a&cycle=5")
        assert re.findall(r'id="cycle-(\d+)"', early.text) == list(map(str, range(5, 25)))
        link = next(each for each in addresses(early) if each.startswith("request"))
        assert "<draft> draft 4 </draft>" in words(await client.get(link.replace("cycle=5&", "")))
        assert "no cycle 900" in words(await client.get("run?id=a&cycle=900"))


async def saved(store, folder, name, good):
    flow = as_agent(lambda text: text if int(text) in good else "wrong", name="echo")
    rows = [{"q": str(number)} for number in range(60)]
    found = await evaluate(
        flow, rows, message="q", key="q", scorer=lambda out, row: out == row["q"], store=store
    )
    found.save(folder / name)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_evaluations_are_filtered_sorted_and_compared(store, tmp_path):
    folder = tmp_path / "saved"
    await saved(store, folder, "old.json", range(57))
    await saved(store, folder, "new.json", range(20, 60))
    (folder / "other.json").write_text('{"key": "SECRET"}')
    (folder / "cut.json").write_text((folder / "old.json").read_text()[:900])
    (tmp_path / "outside.json").write_text((folder / "old.json").read_text())

    async def keys(query):
        return re.findall(r"data-stop><b>(\d+)", (await client.get(f"evaluation?{query}")).text)

    async with console(store, evaluations=folder) as client:
        assert "other.json" not in words(await client.get("evaluations"))
        assert await keys("name=old.json&show=failed") == ["57", "58", "59"]
        assert (await keys("name=new.json&sort=-score"))[0] == "20"
        assert await keys("name=old.json&search=WRONG&sort=cost") == ["57", "58", "59"]
        assert len(await keys("name=old.json&page=2")) == 10
        assert "95.0%" in words(await client.get("evaluation?name=old.json&findings=1"))
        compared = words(await client.get("difference?a=old.json&b=new.json"))
        assert "Worse by 0.283" in compared and "rows better 3 rows worse 20" in compared
        assert "cut off" in words(await client.get("evaluation?name=cut.json"))
        for name in ("other.json", "../outside.json", tmp_path / "outside.json"):
            assert (await client.get("evaluation", params={"name": str(name)})).status_code == 404


async def test_text_stays_text_on_every_page_under_a_strict_policy(store, tmp_path):
    bad = "</textarea></title>'>" + AWKWARD
    name = "<img src=x>\"'"

    @tool(description=bad)
    def act(text: str) -> str:
        return bad

    model = ScriptedModel(lambda _: tool_call("act", text=bad.replace("\ud800", "")), name=name)
    agent = LLMAgent(
        model=model, system_prompt=bad, tools=[act], permissions=[ask_first("act", editable=True)]
    )
    flow = SequentialFlow([refine((1, 2), [bad, bad + "!"]), agent], name=name, keep_going=True)
    await until_paused(flow, store, bad, run_id=f"../{name}&#?", tags={name: name})
    rows = [{name: bad, "id": name}]
    found = await evaluate(
        {name: refine((1, 2), [bad, name])}, rows, key="id", scorer=lambda *_: False
    )
    found.save(tmp_path / "<img src=x>.json")
    same = httpx.QueryParams(a=f"../{name}&#?", b=f"../{name}&#?")
    files = httpx.QueryParams(a="<img src=x>.json", b="<img src=x>.json")
    async with console(store, flow, evaluations=tmp_path) as client:
        pages = await every_page(client, f"compare?{same}", f"difference?{files}")
        pages["refused"] = await client.get("evaluation", params={"name": name})
    assert {each.partition("?")[0] for each in pages} >= {"run", "request", "fork", "inbox", "row"}
    for page in pages.values():
        assert not re.search(r"<img src=x|\x1b|\u202e| style=|(href|src|action)=\"[^/#]", page.text)
        assert page.text.count("</textarea>") == page.text.count("<textarea")
        policy = page.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize("check", [lambda _: Deny("No."), lambda text: text.replace("4111", "#")])
async def test_what_a_guard_withheld_is_on_no_page(store, side, check):
    writer = Writer(model=ScriptedModel(lambda _: "card 4111" if side == "output" else "fine"))
    inner = CycleFlow([writer], observer=lambda _: Verdict(False, "more"), cycles=2)
    flow = Guard(inner, **{side: [check]})
    message = "card 4111" if side == "input" else "go"
    await flow.call(message, store=store, run_id="a")
    await flow.submit(message, store=store, run_id="b")
    async with console(store, flow) as client:
        pages = await every_page(client, "compare?a=a&b=b")
        await supervise([flow], store=store, once=True)
        later = await every_page(client)
    assert (await store.run("b")).status == "finished"
    for address, page in [*pages.items(), *later.items()]:
        assert "card 4111" not in words(page), address


@pytest.mark.parametrize(
    ("address", "form", "status", "message"),
    [
        ("run?id=nope", None, 404, "no such run"),
        ("compare?a=a&b=nope", None, 404, "no such run"),
        ("abort?id=nope", {}, 404, "no such run"),
        ("answer?id=nope&question=1", {}, 404, "no such run"),
        ("answer?id=a&question=1", {}, 409, "no longer waits"),
        ("some/where", None, 404, "no such page"),
        ("run", None, 400, "cut short"),
        ("run?id=a&cycle=-1", None, 400, "whole number"),
        ("request?id=a&path=loop&at=1", None, 404, "no such request"),
        ("?status=odd", None, 400, "status"),
        ("?tag=acme", None, 400, "name=value"),
        ("send?id=a", {"message": "late"}, 409, "finished"),
        ("abort?id=a", {}, 409, "already finished"),
        ("start", {"flow": "loop", "message": " "}, 400, "Write a message"),
        ("start", {"flow": "loop", "message": "{", "json": "on"}, 400, "takes JSON"),
        ("start", {"flow": "loop", "message": "x", "usd": "0,50"}, 400, "such as 0.50"),
        ("start", {"flow": "loop", "message": "x", "usd": "-1"}, 400, "usd"),
        ("start", {"flow": "loop", "message": "x" * 5_000_001}, 413, "at most 5 MB"),
        ("fork?id=a", {"before": "cycle 9"}, 400, "never reached"),
        ("fork?id=a", {"before": "cycle 2", '"cycles"': "few"}, 400, "cycles takes a number"),
        ("fork?id=a", {"before": "cycle 2", '"cycles"': "0"}, 400, "cycles"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_bad_input_gets_a_plain_message_and_changes_nothing(
    store, address, form, status, message
):
    flow = echoes_its_prompt()
    await flow.call("go", store=store, run_id="a")
    before = await store.runs()
    async with console(store, flow) as client:
        response = await client.request("GET" if form is None else "POST", address, data=form)
    assert response.status_code == status and message in words(response)
    assert await store.runs() == before


async def test_a_store_that_is_down_gets_a_plain_message_and_the_console_outlives_it(tmp_path):
    file = tmp_path / "runs.db"
    file.write_text("This is no database. " * 100)
    async with SQLiteStore(file) as store, console(store, echoes_its_prompt()) as client:
        form = {"flow": "loop", "message": "go"}
        for response in [await client.get("inbox"), await client.post("start", data=form)]:
            assert response.status_code == 503 and "The store is down" in words(response)
        file.unlink()
        assert "No runs yet" in words(await client.get(""))


async def test_only_a_known_person_on_the_consoles_own_page_can_act(store):
    await until_paused(desk([]), store)
    async with console(store, identify=lambda request: request.headers.get("user")) as client:
        for response in [await client.get("run?id=a"), await client.post("abort?id=a")]:
            assert response.status_code == 401 and "desk" not in response.text
        client.headers = {"user": "ann"}
        assert (await client.get("abort?id=a")).is_client_error
        for headers in [
            {},
            {"origin": "null"},
            {"origin": "http://localhost:3000"},
            OURS | {"sec-fetch-site": "same-site"},
        ]:
            assert (await client.post("abort?id=a", headers=headers)).status_code == 403
    assert (await store.run("a")).status == "paused"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"identify": "ann"}, "identify must be a function"),
        ({"flows": refine()}, "flows must be a list"),
        ({"flows": [refine(), refine()]}, "Two flows are named 'refine'"),
        ({"evaluations": "no/such/folder"}, "must be a folder"),
    ],
)
def test_mistaken_arguments_are_refused(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        console_app(SQLiteStore(tmp_path / "runs.db"), **{"identify": str} | settings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "There is no store at runs.db"), (["plain.py"], "plain.py has no agents")],
)
def test_the_command_refuses_a_mistyped_store_and_a_file_with_no_flows(
    tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plain.py").write_text("")
    done = CliRunner().invoke(main, ["ui", *arguments, "--store", "runs.db"])
    assert done.exit_code and message in done.output
    assert not (tmp_path / "runs.db").exists()
