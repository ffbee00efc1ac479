"""`tune`: a race between variants of a flow, and one test of its winner on fresh rows.

Where to look:

    tuner.py                  the whole search and the test; only it holds the held-out rows
    space.py, split.py        build the candidates, and divide the rows
    prices.py                 finds what can be refused at once
    goals.py                  pure statistics: who leaves the race, who leads it, and the verdict
    race.py, scoreboard.py    run the stages, and keep each run's mark
    allowance.py              holds back the final test's share of the budget
    rewrite.py                gepa's adapter; `reflection.py` has what its model is shown
    result.py                 `Tuning`, with its sentences in `findings.py` and report in `page.py`
"""
