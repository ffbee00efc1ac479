import subprocess
from pathlib import Path

import pytest

from tests.support.fork_server import PYTHON

EXAMPLE = Path(__file__).parents[2] / "examples" / "refund.py"


@pytest.fixture
def refund(tmp_path):
    def run(*args):
        command = [*PYTHON, "-u", "-Werror", EXAMPLE, *args]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        return done.stdout + done.stderr

    return run


def test_a_refund_is_paid_once_when_a_later_process_approves_it(refund, tmp_path):
    assert "A-1 waits for approval" in refund("request", "A-1", "Broken. It cost 40.")
    assert refund("pending") == 'A-1: Allow refund with {"order": "A-1", "amount": 40.0}?\n'
    assert not (tmp_path / "refunds.ledger").exists()
    for _ in range(2):
        assert refund("approve", "A-1") == "Refunded 40.00 on order A-1.\n"
    [payment] = (tmp_path / "refunds.ledger").read_text().splitlines()
    assert payment.startswith("A-1 40.00 ")


def test_a_denied_refund_is_not_paid_and_a_small_one_needs_no_approval(refund, tmp_path):
    refund("request", "A-1", "It cost 400.")
    assert refund("deny", "A-1").startswith("Not allowed")
    assert refund("request", "A-2", "It cost 5.") == "Refunded 5.00 on order A-2.\n"
    assert (tmp_path / "refunds.ledger").read_text().startswith("A-2 5.00 ")


def test_an_unknown_order_is_reported(refund):
    assert refund("approve", "nope").startswith("There is no run 'nope'")
