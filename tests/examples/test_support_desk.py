import asyncio
import runpy
import subprocess
from pathlib import Path

import pytest

from loopwright import AnswerError
from tests.support.fork_server import PYTHON

SCRIPT = Path(__file__).parents[2] / "examples" / "support_desk.py"
BROKEN = "Please refund order A-1001. I paid with 4111 1111 1111 1111."
WAITS = "A colleague has to approve this refund."


@pytest.fixture
def desk(tmp_path, monkeypatch, capsys):
    """Run a command in this process, on a flow that is built anew."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DESK_MODEL", raising=False)

    def run(*words):
        example = runpy.run_path(str(SCRIPT))
        asyncio.run(example["main"](example["parser"]().parse_args(words)))
        return capsys.readouterr().out.strip()

    return run


def payments():
    ledger = Path("desk.ledger")
    lines = ledger.read_text(encoding="utf-8").splitlines() if ledger.exists() else []
    return [line.split()[:3] for line in lines]


def test_a_second_process_edits_the_refund_and_the_conversation_goes_on(desk):
    assert desk("say", "ada", BROKEN) == WAITS
    assert desk("pending") == 'ada: Allow refund with {"order": "A-1001", "amount": 80.0}?'
    with pytest.raises(AnswerError, match="greater than 0"):
        desk("approve", "ada", "--amount", "-5")
    command = [*PYTHON, str(SCRIPT), "approve", "ada", "--amount", "30"]
    approver = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert (approver.stdout, approver.stderr) == ("Refunded 30.00 on order A-1001.\n", "")
    assert (payments(), desk("pending")) == ([["ada", "A-1001", "30.00"]], "")
    desk("say", "ada", "And my router is offline.")
    assert desk("history", "ada").splitlines() == [
        "user: Please refund order A-1001. I paid with [card number].",
        "assistant: Refunded 30.00 on order A-1001.",
        "user: And my router is offline.",
        "assistant: There is no outage. Restart the router.",
    ]


def test_a_message_during_the_pause_is_checked_and_answered_after_it(desk):
    desk("say", "ada", BROKEN)
    assert desk("say", "ada", "My router is down. My card is 4111111111111111.").startswith("Noted")
    assert desk("deny", "ada", "No receipt.") == "There is no outage. Restart the router."
    assert "user: My router is down. My card is [card number]." in desk("history", "ada")
    assert payments() == []


def test_an_approver_cannot_pay_more_than_the_price(desk):
    desk("say", "ada", BROKEN)
    assert "paid 80.00" in desk("approve", "ada", "--amount", "500")
    assert payments() == []


def test_customers_reach_only_their_own_orders_and_small_refunds_need_nobody(desk):
    assert desk("say", "bob", BROKEN) == "This customer has no order A-1001."
    assert desk("say", "bob", "I meant B-2002.") == "Refunded 15.00 on order B-2002."
    assert (payments(), desk("history", "ada")) == ([["bob", "B-2002", "15.00"]], "")
    assert [desk("spending", each) for each in ("acme", "globex")] == [
        "0 of 1000 requests",
        "6 of 1000 requests",
    ]
