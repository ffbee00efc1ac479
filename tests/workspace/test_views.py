"""Each cycle's files, as progress and a report show them."""

import io

from loopwright import CycleFlow
from loopwright.observe import Progress, report
from tests.support.folders import coder, four_tests, make, writes


def test_progress_and_the_report_show_each_cycles_diff_as_text(tmp_path):
    repo = make(tmp_path / "repo", {"code": "0\n"})
    flow = CycleFlow([writes({"code": "4\n", "page": "<script>\x1b[2J\n"})], observer=four_tests)
    shown = io.StringIO()
    result = flow.call_sync("fix", workspace=repo, on_event=Progress(file=shown))
    assert "  | code:\n  | -0\n  | +4\n" in shown.getvalue()
    assert "+<script>\\x1b[2J" in shown.getvalue()
    page = report(result)
    assert "<del>-0\n</del><ins>+4\n</ins>" in page
    assert "+&lt;script&gt;" in page


def test_the_report_says_that_the_start_won_and_where_the_edits_are(tmp_path):
    repo = make(tmp_path / "repo", {"code": "3"})
    flow = CycleFlow([coder(1, 2)], observer=four_tests, cycles=2, returns="best")
    result = flow.call_sync("fix", workspace=repo)
    page = report(result)
    assert "The files at the start scored 3, and every edit less. 2 cycles took" in page
    assert f"--restore {list(result.changes.displaced)[-1]} --to NEW_FOLDER" in page
