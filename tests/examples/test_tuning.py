import html
import runpy
from pathlib import Path

import anyio

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tuning.py"))


def test_asking_the_small_model_first_saves_most_of_the_cost(tmp_path, capsys):
    tuning = anyio.run(EXAMPLE["main"], ["--rows", "100", "--html", str(tmp_path / "tuning.html")])
    tuned, baseline = tuning.comparison.usage
    assert tuned.cost < 0.7 * baseline.cost
    assert tuning.comparison.difference > -0.05
    answer = capsys.readouterr().out.splitlines()[0]
    assert answer in html.unescape((tmp_path / "tuning.html").read_text(encoding="utf-8"))
