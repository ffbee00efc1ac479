"""Setting the wall clock that the library sees."""

import time
from datetime import timedelta


def move_clock(monkeypatch, **by):
    now, seconds = time.time, timedelta(**by).total_seconds()
    monkeypatch.setattr(time, "time", lambda: now() + seconds)
