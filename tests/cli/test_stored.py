import asyncio
import json
import re
import shlex
import signal
import socket

import pytest

from loopwright import as_agent
from loopwright.stores import SQLiteStore

STORE = ("--store", "runs.db")
JOB = (*STORE, "--run-id", "job")


def suggested(err, flag=""):
    """Return the arguments of the resume command that a message suggests."""
    return shlex.split(re.search(f"loopwright (resume [^<\n]*{flag}[^<\n]*)", err)[1])


def test_a_question_pauses_the_run_and_resume_answers_it(command):
    code, out, err = command("run", "app.py:approve", "it", *STORE)
    assert (code, out, "Publish it?" in err) == (3, "", True)
    assert command(*suggested(err), "perhaps")[::2] == (
        2,
        "Error: 'perhaps' does not fit. Expected: yes / no.\n",
    )
    code, _, err = command(*suggested(err), "no")
    assert (code, "Note?" in err) == (3, True)
    assert command(*suggested(err), "42")[:2] == (0, '[false, "42"]\n')


@pytest.mark.parametrize(
    ("answer", "output"),
    [
        ("yes", "Paid 80."),
        ('{"args": {"amount": 30}}', "Paid 30."),
        ('{"reason": "No receipt."}', "Not allowed: No receipt."),
    ],
)
def test_an_approval_is_edited_in_json(command, answer, output):
    code, _, err = command("run", "app.py:clerk", "Pay.", *STORE)
    assert (code, '{"args": ' in err) == (3, True)
    for wrong, why in [
        ('{"amount": 30}', "Expected: yes"),
        ('{"args": {"amount": "x"}}', "amount"),
    ]:
        refused = command(*suggested(err), wrong)
        assert (refused.code, why in refused.err) == (2, True)
    assert command(*suggested(err), answer)[:2] == (0, f"{output}\n")


def test_an_answer_to_no_question_is_misuse(command):
    paused = json.loads(command("run", "app.py:approve", "it", *JOB, "--json").out)
    assert (paused["status"], paused["questions"][0]["text"]) == ("paused", "Publish it?")
    code, _, err = command("resume", "app.py:approve", "job", *STORE, "--answer", "abc", "yes")
    assert (code, "no open question 'abc'. `loopwright show`" in err) == (2, True)


def test_the_wrong_flow_or_message_for_a_run_is_misuse(command):
    command("run", "app.py:approve", "it", *JOB)
    assert command("resume", "app.py:shout", "job", *STORE).code == 2
    assert command("run", "app.py:approve", "another", *JOB).code == 2
    assert command("resume", "app.py:approve", "job", *STORE).code == 3


def test_show_has_the_latest_draft_of_a_process_that_died(spawn, command):
    assert spawn("run", "app.py:doomed", "hi", *JOB).wait() == 9
    out = command("show", "job", *STORE).out
    assert "or died" in out
    assert out.endswith("\n\nx!\n")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupt_prints_the_work_so_far_and_can_resume(spawn, command, folder, number, code):
    process = spawn("run", "app.py:slow", "hi", *JOB)
    assert "waiting\n" in process.stderr
    process.send_signal(number)
    out = process.stdout.readline()
    (folder / "go").touch()
    err = process.stderr.read()
    assert (process.wait(), out) == (code, "hi drafted\n")
    assert command(*suggested(err))[:2] == (0, "hi drafted done\n")
    assert (folder / "first.log").read_text() == "ran\n"


MAIL = """
import pathlib, sys, time

def mail(to):
    with open("sent", "a") as sent:
        print(to, file=sent)
    print("sending", file=sys.stderr)
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    return "sent"
"""


@pytest.mark.parametrize("second", [None, signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("name", ["run", "worker"])
def test_only_a_second_signal_leaves_a_plain_function_behind(spawn, command, folder, name, second):
    (folder / "post.py").write_text(MAIL)
    if name == "worker":
        flow = as_agent(str, name="mail")
        asyncio.run(flow.submit("ann", store=SQLiteStore("runs.db"), run_id="job"))
    given = ["ann", *JOB] if name == "run" else ["--grace", "0", *STORE]
    process = spawn(name, "post.py:mail", *given)
    assert "sending\n" in process.stderr
    process.terminate()
    assert any("still at work" in line for line in process.stderr)
    if second:
        process.send_signal(second)
        process.wait(20)
    (folder / "go").touch()
    process.wait(20)
    assert command("resume", "post.py:mail", "job", *STORE).out == "sent\n"
    assert (folder / "sent").read_text() == "ann\n" * (2 if second else 1)


@pytest.mark.parametrize(
    ("flag", "value", "out"), [("--answer", ["7"], "7"), ("--run-again", [], "1")]
)
def test_an_unknown_outcome_takes_a_value_or_runs_again(spawn, command, folder, flag, value, out):
    assert spawn("run", "app.py:charge", "card", *JOB).wait() == 9
    (folder / "go").touch()
    code, _, err = command("resume", "app.py:charge", "job", *STORE)
    assert code == 3
    assert suggested(command("show", "job", *STORE).err, flag)[2:] == suggested(err, flag)[2:]
    assert command(*suggested(err, flag), *value)[:2] == (0, out + "\n")


def test_a_larger_budget_continues_the_run(command):
    code, out, err = command("run", "app.py:two", "hi", *JOB, "--max-requests", "1")
    assert (code, out) == (4, "more\n")
    ended = command(*suggested(err), "2", "--json")
    assert (ended.code, json.loads(ended.out)["usage"]["requests"]) == (0, 2)


def test_collected_failures_can_be_retried(command, folder):
    command("run", "app.py:batch", "[5]", *JOB)
    (folder / "go").touch()
    assert "ZeroDivisionError" in command("resume", "app.py:batch", "job", *STORE).out
    assert command("resume", "app.py:batch", "job", *STORE, "--retry-failed").out == "[5]\n"


def test_runs_lists_and_filters(command, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_STORE", "runs.db")
    command("run", "app.py:shout", "hi", "--run-id", "one\x1b[2J")
    command("run", "app.py:approve", "it", "--run-id", "two")
    assert [row.split()[:3] for row in command("runs").out.splitlines()] == [
        ["RUN", "FLOW", "STATUS"],
        ["two", "approve", "paused"],
        ["one\\x1b[2J", "shout", "finished"],
    ]
    paused = json.loads(command("runs", "--status", "paused", "--json").out)
    assert [run["run_id"] for run in paused] == ["two"]


def test_show_needs_no_code(command, folder):
    command("run", "app.py:capped", "hi", *JOB)
    (folder / "app.py").unlink()
    code, out, _ = command("show", "job", *STORE)
    assert code == 0
    assert all(x in out for x in ("the limit of 2 cycles", "message  hi", "  cycle 2 lambda", "x!"))
    data = json.loads(command("show", "job", *STORE, "--json").out)
    assert (data["output"], data["status"], data["completed"]) == ("x!", "finished", False)
    assert command("show", "job", *STORE, "--html", "run.html")[:2] == (0, "")
    assert "Cycle 2" in (folder / "run.html").read_text(encoding="utf-8")
    code, _, err = command("show", "other", *STORE)
    assert (code, "`loopwright runs` lists" in err) == (2, True)


@pytest.mark.parametrize("arguments", ["runs", "show job", "resume app.py:shout job"])
def test_a_wrong_store_is_named_and_not_created(command, folder, arguments):
    assert command(*arguments.split(), *STORE) == (2, "", "Error: There is no store at runs.db.\n")
    assert not (folder / "runs.db").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "runs --store URL",
        "run app.py:shout hi --store URL",
        "runs --store xURL",
        "run app.py:shout hi --store postgres:/ada:hunter2@nowhere/db",
        "runs URL --store runs.db",
        "draw URL",
    ],
)
def test_a_password_never_shows(command, arguments):
    with socket.socket() as closed:  # bound, so that nothing else can be there
        closed.bind(("127.0.0.1", 0))
        url = f"postgresql://ada:hunter2@127.0.0.1:{closed.getsockname()[1]}/db"
        code, out, err = command(*arguments.replace("URL", url).split())
    assert code in (1, 2)
    assert "Error" in err
    assert "hunter2" not in out + err


def test_send_leaves_a_message_for_a_paused_run(command, folder):
    command("run", "app.py:approve", "it", *JOB)
    assert command("send", "job", "Shorter, please", *STORE).code == 0
    shown = json.loads(command("show", "job", *STORE, "--json").out)
    assert shown["unread"] == ["Shorter, please"]
    code, _, err = command("send", "nobody", "Hello", *STORE)
    assert code != 0 and "'nobody'" in err


def test_the_context_reaches_a_run_and_its_suggested_resume(command, folder):
    (folder / "who.py").write_text(
        "from loopwright import ask, current_call\n"
        "async def flow(text: str) -> str:\n"
        "    return f'{await ask(text)} {current_call().context}'\n"
    )
    code, _, err = command("run", "who.py:flow", "Greeting?", *STORE, "--context", "Ada L")
    assert code == 3
    assert command(*suggested(err), "Hello")[:2] == (0, "Hello Ada L\n")


def test_runs_are_listed_by_tag(command):
    with SQLiteStore("runs.db") as store:
        for tenant in ("acme", "a=b"):
            as_agent(str.upper).call_sync("x", store=store, run_id=tenant, tags={"tenant": tenant})
    listed = json.loads(command("runs", *STORE, "--tag", "tenant=a=b", "--json").out)
    assert [run["run_id"] for run in listed] == ["a=b"]
    code, _, err = command("runs", *STORE, "--tag", "acme")
    assert (code, "--tag tenant=acme" in err) == (2, True)


JOBS = """
import asyncio, os
from loopwright import as_agent, ask

@as_agent
async def mail(name):
    if name in os.environ.get("DOWN", ""):
        raise ConnectionError("down")

async def collect(_):
    try:
        await mail.call("a")
    except ConnectionError:
        await mail.call("b")
    else:
        return "sent"
    raise RuntimeError("one failed")

async def pool(_):
    jobs = list(os.environ["JOBS"])
    async def work():
        while jobs:
            await mail.call(jobs.pop(0))
            await ask("Go on?")
    await asyncio.gather(work(), work())
"""


def test_the_way_on_retries_caught_failures_if_a_plain_resume_would_not(
    command, folder, monkeypatch
):
    (folder / "jobs.py").write_text(JOBS, encoding="utf-8")
    monkeypatch.setenv("DOWN", "a")
    err = command("run", "jobs.py:collect", "x", *JOB).err
    monkeypatch.delenv("DOWN")
    assert command(*suggested(err))[:2] == (0, "sent\n")


def test_a_refused_resume_is_not_suggested_again(command, folder, monkeypatch):
    (folder / "jobs.py").write_text(JOBS, encoding="utf-8")
    monkeypatch.setenv("JOBS", "abcd")
    command("run", "jobs.py:pool", "x", *JOB)
    monkeypatch.setenv("JOBS", "dcba")
    code, _, err = command("resume", "jobs.py:pool", "job", *STORE)
    assert (code, "To continue" in err) == (2, False)
    other = command("resume", "jobs.py:collect", "job", *STORE)  # a refusal that no answer lifts
    assert (other.code, "loopwright resume" in other.err) == (2, False)
    assert command(*suggested(err, "--run-again")).code == 3
