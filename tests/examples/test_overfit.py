import runpy
from pathlib import Path

import anyio

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "overfit.py"))


def test_the_loop_improves_and_then_stops_paying_while_its_critic_rises(tmp_path, capsys):
    evaluation = anyio.run(EXAMPLE["main"], ["--rows", "25", "--html", str(tmp_path / "eval.html")])
    caps = evaluation["refine"].by_cycle
    assert caps[0].mean + 0.2 < caps[-1].mean < caps[3].mean - 0.05
    ratings = [cap.observer_mean for cap in caps]
    assert ratings == sorted(ratings)
    [answer] = [line for line in capsys.readouterr().out.splitlines() if "it then falls" in line]
    assert answer in (tmp_path / "eval.html").read_text(encoding="utf-8")
