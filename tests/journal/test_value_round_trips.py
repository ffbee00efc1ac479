"""A run with no store, a stored run and its resume in another process agree."""

import json
import os
import subprocess
import sys
from pathlib import Path

import anyio

from loopwright import StoreError
from tests.journal.generated import CASES, KEY, build
from tests.support.journals import contents


def test_generated_values_and_errors_agree_or_are_refused_by_name(store, tmp_path):
    expected, refused = {}, []

    async def run_all():
        for case in CASES:
            flow, can_keep = build(case, [])
            plain = (await flow.call("x")).output
            try:
                assert (await flow.call("x", store=store, run_id=case)).output == plain, case
                assert can_keep, case
                expected[case] = json.loads(json.dumps(plain).replace(KEY, "[hidden]"))
            except StoreError as refusal:
                assert not can_keep, f"{case}: {refusal}"
                assert "'flow/leaf' cannot be stored: a value of type" in str(refusal)
                refused.append(case)
            assert KEY not in await contents(store, case), case

    anyio.run(run_all)
    assert 5 < len(refused) < len(CASES) / 5
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    resumed = subprocess.run(
        [sys.executable, "-m", "tests.journal.generated", tmp_path / "runs.db"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": seed},
        capture_output=True,
        text=True,
    )
    assert resumed.returncode == 0, resumed.stderr
    found = json.loads(resumed.stdout)
    assert found["ran"] == []
    for case, output in expected.items():
        assert found["outputs"][case] == output, case
