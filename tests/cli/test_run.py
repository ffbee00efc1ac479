import json
import logging
import subprocess
import sys

import pytest


def test_only_the_result_goes_to_standard_output(spawn):
    process = spawn("run", "app.py:noisy", "héllo")
    out, err = process.communicate()
    assert (process.returncode, out) == (0, "héllo\n")
    assert all(text in err for text in ("from print", "from a child", "noisy finished"))


@pytest.mark.filterwarnings("default::loopwright.LoopwrightWarning")
def test_quiet_shows_no_progress_but_still_warns(command, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])  # pytest's own
    assert command("run", "app.py:shout", "hi", "-q") == (0, "HI\n", "")
    assert command("run", "app.py:negated", "hi", "-q").err.startswith("Warning:")


def test_a_flow_may_be_in_a_package_or_import_its_neighbours(command, folder):
    (folder / "pack").mkdir()
    (folder / "pack/__init__.py").touch()
    (folder / "pack/words.py").write_text("flow = str.title")
    (folder / "pack/inner.py").write_text("from .words import flow")
    (folder / "pack/json.py").write_text("from words import flow")
    assert command("run", "pack.inner:flow", "a b").out == "A B\n"
    assert command("run", "pack/json.py:flow", "a b").out == "A B\n"
    assert "Name it as package.module:flow" in command("run", "pack/inner.py:flow", "x").err


def test_json_has_the_output_the_reason_and_the_usage(command):
    code, out, _ = command("run", "app.py:capped", "hi", "--json")
    data = json.loads(out)
    assert (code, data["status"], data["output"]) == (4, "incomplete", "x!")
    assert data["stopped"] == {"type": "StoppedByLimit", "limit": 2}
    assert data["usage"]["requests"] == 0


def test_a_failure_shows_the_users_frames_and_not_ours(command):
    code, out, err = command("run", "app.py:divide", "hi")
    assert (code, out, err.count("File ")) == (1, "", 1)
    assert "return 1 / 0" in err
    error = json.loads(command("run", "app.py:divide", "hi", "--json").out)["error"]
    assert error == {"type": "ZeroDivisionError", "message": "division by zero", "path": "divide"}


@pytest.mark.parametrize("flag", ["--max-requests=2", "--max-tokens=200", "--max-usd=18"])
def test_a_budget_leaves_an_incomplete_result(command, flag):
    code, out, err = command("run", "app.py:chatty", "hi", flag)
    assert (code, out) == (4, "more\n")
    assert "the budget was spent" in err


def test_a_time_budget_does_not_wait_for_a_stuck_thread(spawn):
    process = spawn("run", "app.py:slow", "hi", "--max-seconds", "3")
    assert (process.communicate()[0], process.returncode) == ("hi drafted\n", 4)


def test_a_question_with_no_terminal_and_no_store_names_the_fix(command):
    code, _, err = command("run", "app.py:approve", "it")
    assert (code, "Add --store" in err.splitlines()[-1]) == (2, True)


def test_ctrl_c_during_the_import_is_no_failure(command, folder):
    (folder / "heavy.py").write_text("import signal; signal.default_int_handler(2, None)")
    assert command("run", "heavy.py:flow", "hi") == (130, "", "")


def test_a_graphs_missing_input_is_misuse(command):
    code, _, err = command("run", "app.py:graph", '{"word": "Hi"}', "-q")
    assert (code, "'name'" in err) == (2, True)


def test_it_writes_a_report(command, folder):
    command("run", "app.py:capped", "hi", "--html", "run.html")
    assert "Cycle 2" in (folder / "run.html").read_text(encoding="utf-8")


def test_draw_prints_mermaid(command):
    code, out, _ = command("draw", "app.py:capped", "--vertical")
    assert (code, out.splitlines()[0]) == (0, "flowchart TB")
    assert "feedback" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.py:flow x", "There is no file missing.py"),
        ("no.such:flow x", "There is no module no.such"),
        ("app.py x", "Name the flow too"),
        ("app.py:shuot x", "Did you mean 'shout'"),
        ("app.py:NUMBER x", "not an agent or a function. Its agents are shout"),
        ("app.py:Order x", "not an agent"),
        ("broken.py:flow x", "(broken.py, line 2): ModuleNotFoundError: No module named 'absent'"),
        ("syntax.py:flow x", "SyntaxError"),
        ("exits.py:flow x", "__main__"),
        ("app.py:shout x --run-id a", "--run-id needs a store"),
        ("app.py:shout x --file app.py", "not both"),
        ("app.py:shout --file nothing.txt", "does not exist"),
        ("app.py:shout", "Standard input is empty"),
        ("app.py:shout x --max-usd 0", "--max-usd"),
        ("app.py:shout x --max-usd nan", "usd"),
        ("app.py:shout x --html nowhere/a.html", "no folder nowhere"),
        ("app.py:shout x --store nowhere/runs.db", "no folder nowhere"),
        ("app.py:lengths words", "needs its message as JSON"),
        ('app.py:double {"count":"many"}', "does not fit 'double'"),
    ],
)
def test_misuse_gets_one_clear_message(command, folder, arguments, cause):
    (folder / "broken.py").write_text("\nimport absent")
    (folder / "syntax.py").write_text("def (")
    (folder / "exits.py").write_text("raise SystemExit(0)")
    code, out, err = command("run", *arguments.split())
    assert (code, out, ("\n" + err).count("\nError: ")) == (2, "", 1)
    assert cause in err
    assert "Traceback" not in err


TEXT = "Café ☕\nsecond line"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        (TEXT + "\n").replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.encode("utf-16-le"),
    ],
)
def test_a_message_reads_the_same_however_it_was_saved(command, folder, data):
    (folder / "message.txt").write_bytes(data)
    assert command("run", "app.py:spell", "-f", "message.txt").out == ascii(TEXT) + "\n"
    assert command("run", "app.py:spell", stdin=data).out == ascii(TEXT) + "\n"


@pytest.mark.parametrize(
    ("encoding", "cause"), [("cp1252", "line 2, byte 0xe9"), ("mac-roman", "line 2, byte 0x8e")]
)
def test_another_encoding_is_named_and_not_guessed(command, encoding, cause):
    data = "a\ncafé".encode(encoding)
    code, _, err = command("run", "app.py:shout", stdin=data)
    assert (code, cause in err, "--encoding" in err) == (2, True, True)
    assert command("run", "app.py:shout", "--encoding", encoding, stdin=data).out == "A\nCAFÉ\n"


@pytest.mark.parametrize(
    ("arguments", "out"),
    [
        (["app.py:spell", "[1]"], "'[1]'"),
        (["app.py:spell", "[1]", "--json-message"], "[1]"),
        (["app.py:lengths", '["a", "bc"]'], "[1, 2]"),
        (["app.py:double", '{"count": 2}'], "4"),
        (["app.py:graph", "Ada"], "Hello, Ada"),
        (["app.py:graph", '{"name": "Ada", "word": "Hi"}'], "Hi, Ada"),
    ],
)
def test_the_message_takes_the_type_that_the_flow_wants(command, arguments, out):
    assert command("run", *arguments, "-q") == (0, out + "\n", "")


def test_an_argument_in_another_encoding_is_named(command):
    code, _, err = command("run", "app.py:shout", "caf\udce9")
    assert (code, "not UTF-8" in err) == (2, True)


def test_a_run_on_a_text_loads_nothing_heavy(tmp_path):
    (tmp_path / "plain.py").write_text("async def shout(text: str): return text.upper()")
    line = [sys.executable, "-X", "importtime", "-m", "loopwright", "run", "plain.py:shout", "a"]
    ended = subprocess.run(line, capture_output=True, text=True, check=True, cwd=tmp_path)
    loaded = {row.rpartition("|")[2].strip() for row in ended.stderr.splitlines()}
    assert ended.stdout == "A\n" and "click.core" in loaded
    assert not {"pydantic_core", "loopwright.graph.graph", "loopwright.llm.config"} & loaded


def test_help_loads_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "loopwright", "--help"]
    ended = subprocess.run(line, capture_output=True, text=True, check=True)
    loaded = {row.rpartition("|")[2].strip() for row in ended.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"litellm", "openai", "pydantic", "rich", "psycopg", "temporalio"}
    assert not any(name.startswith("loopwright.datasets") for name in loaded)
    assert "Exit codes" in ended.stdout
    assert "\n  eval        Score flows" in ended.stdout
