import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.release
SAMPLE = Path(__file__).with_name("typed_sample.py")


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda c: c[0],
)
def test_outputs_are_inferred_and_mismatches_rejected(checker):
    lines = SAMPLE.read_text().splitlines()
    expected = {number for number, line in enumerate(lines, 1) if line.endswith("# rejected")}
    done = subprocess.run([sys.executable, "-m", *checker, SAMPLE], capture_output=True, text=True)
    found = {int(n) for n in re.findall(r"typed_sample\.py:(\d+):.*error", done.stdout)}
    assert found == expected, done.stdout + done.stderr
