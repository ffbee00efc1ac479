"""`loopwright serve`, and the support desk behind it."""

import asyncio
import os
import re
import runpy
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from loopwright import Allow
from loopwright.cli import main
from loopwright.core.journal.format.entries import HEADER
from loopwright.stores import SQLiteStore
from tests.serve.test_mcp import over_http
from tests.support import served
from tests.support.fork_server import PYTHON_FOR_SERVERS
from tests.support.serving import Chat, resolved

pytestmark = pytest.mark.anyio
DESK = Path(__file__).parents[2] / "examples" / "support_desk.py"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("LOOPWRIGHT_STORE", "LOOPWRIGHT_TOKEN", "DESK_MODEL"):
        monkeypatch.delenv(name, raising=False)


@contextmanager
def command(*args, **env):
    """Yield the server's URL, its token's header, and a list that holds its standard error."""
    words = [*PYTHON_FOR_SERVERS, "-m", "loopwright", "serve", *args, "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=os.environ | env) as server:
        try:
            log = [server.stderr.readline() for _ in range(2 if env else 3)]
            url = re.search(r"http://127\.0\.0\.1:\d+", log[1])[0]
            yield url, {"authorization": f"Bearer {log[-1].split()[-1]}"}, log
        finally:
            server.terminate()
            log += server.stderr.readlines()
    assert server.returncode == 0


async def test_it_needs_its_token_keeps_to_a_budget_and_resumes_what_staff_answer(tmp_path):
    site = "http://localhost:3000"
    words = ("--user", "ada", "--allow-origin", site, "--may-answer", "none", "--max-requests", "4")
    with command(f"{DESK}:flow", *words) as (url, token, log):
        for headers, status in [
            ({}, 401),
            (token | {"host": "site.example"}, 421),
            (token | {"origin": "http://site.example"}, 403),
        ]:
            assert (await Chat(url, headers=headers).say("Hi")).status == status
        chat = Chat(url, headers=token | {"origin": site})
        async with chat.client() as client:
            check = await client.options("/", headers={"access-control-request-method": "POST"})
        assert check.headers["access-control-allow-origin"] == site
        pause = await chat.say("Refund A-1001 to 4111 1111 1111 1111")
        async with SQLiteStore("loopwright.db") as store:
            [question] = await store.questions()
            await store.answer(question.run_id, {question.id: Allow(args={"amount": 30})})
            done = await chat.look()  # which runs nothing itself
            assert '"requests":4' in (await store.find(question.run_id, HEADER)).body
    assert chat.said == ["Refund A-1001 to [card number]", "Refunded 30.00 on order A-1001."]
    assert "4111 1111" not in pause.raw + done.raw
    assert str((tmp_path / "loopwright.db").resolve()) in log[0]


def test_a_flow_with_approvals_needs_to_be_told_who_gives_them(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = CliRunner().invoke(main, ["serve", f"{DESK}:flow", "--port", "0"])
    assert (result.exit_code, "--may-answer none" in result.output) == (2, True)


async def test_a_token_is_asked_for_and_a_failure_is_logged():
    with command(f"{served.__file__}:check", LOOPWRIGHT_TOKEN="sesame") as (url, _, log):
        for given in ("", "Bearer other", "sesame"):
            assert (await Chat(url, headers={"authorization": given}).say("Hi")).status == 401
        reply = await Chat(url, headers={"authorization": "Bearer sesame"}).say("Hi")
    assert re.search("[0-9a-f]{12}", reply.last["message"])[0] in "".join(log)
    assert "AttributeError" in "".join(log) and "sesame" not in "".join(log)


async def test_it_serves_mcp():
    with command(f"{served.__file__}:shop", "--mcp") as (url, token, _):
        async with over_http(url, headers=token) as client:
            result = await client.call_tool("shop", {"message": {"item": "tea"}})
        assert (await Chat(url, headers={"host": "site.example"}).say("Hi")).status == 421
    assert result.content[0].text == "1 tea"


def test_an_open_address_needs_a_token_and_a_port_must_be_free():
    # The flow does not exist, so the command could not come to listen even without the check.
    result = CliRunner().invoke(main, ["serve", "missing.py:flow", "--host", "0.0.0.0"])
    assert (result.exit_code, "LOOPWRIGHT_TOKEN" in result.output) == (2, True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        words = [*PYTHON_FOR_SERVERS, "-m", "loopwright", "serve", "builtins:repr", "--port", port]
        done = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "Choose another with --port" in done.stderr) == (2, True)


@pytest.mark.parametrize("option", ["--client-tool=show_*", "--on-disconnect=continue"])
def test_an_option_that_mcp_cannot_keep_is_refused(option):
    result = CliRunner().invoke(main, ["serve", "missing.py:flow", "--mcp", option])
    assert (result.exit_code, "are for AG-UI" in result.output) == (2, True)


async def test_the_desks_customers_cannot_approve_their_own_refunds():
    desk = runpy.run_path(str(DESK))
    async with SQLiteStore("desk.db") as store:
        chat = Chat(desk["web_app"](store, lambda request: request.headers["x-user"]))
        [waiting] = (await chat.say("Please refund order A-1001.")).interrupts
        [question] = await store.questions(tags={"tenant": "acme"})
        forged = await chat.resume(resolved({"id": question.id}, {"approved": True}))
        assert (forged.interrupts, Path("desk.ledger").exists()) == ([waiting], False)
        waits = asyncio.create_task(chat.resume(resolved(waiting, None)))
        await desk["decide"](store, "ada", desk["Allow"]())
        await waits
        assert (await store.spending(desk["account_of"]("acme"))).requests == 4
    assert chat.said == ["Please refund order A-1001.", "Refunded 80.00 on order A-1001."]


async def test_an_approval_that_expires_is_denied_and_frees_the_thread(monkeypatch):
    monkeypatch.setenv("DESK_APPROVAL_SECONDS", "0.5")
    desk = runpy.run_path(str(DESK))
    async with SQLiteStore("desk.db") as store:
        chat = Chat(desk["web_app"](store, lambda request: request.headers["x-user"]))
        [waiting] = (await chat.say("Please refund order A-1001.")).interrupts
        assert "Not allowed" in (await chat.resume(resolved(waiting, None))).text
        assert (await chat.say("My router is down")).outcome == "success"
    assert not Path("desk.ledger").exists()
