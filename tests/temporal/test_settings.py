"""Mistakes that show before any server is contacted."""

import subprocess
import sys

import pytest

from loopwright import ConfigError
from loopwright.stores import SQLiteStore
from loopwright.temporal import Fleet, Worker


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "runs.db")


def test_importing_loads_no_sdk():
    code = "import sys, loopwright.temporal; print({'temporalio', 'psycopg'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_missing_sdk_names_the_extra(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "temporalio.client", None)
    with pytest.raises(ConfigError, match=r"loopwright\[temporal\]"):
        Fleet(store=store)


@pytest.mark.services
@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda store: Worker([], store=store), "list of flows"),
        (lambda store: Worker(len, store=store), "list of flows"),
        (lambda store: Worker([lambda x: 1, lambda x: 2], store=store), "Two flows are named"),
        (lambda store: Worker([len], store=store, concurrency=0), "concurrency"),
        (lambda store: Worker([len], store=store, grace=-1), "grace"),
        (lambda store: Fleet(store="runs.db"), "must be a store"),
        (lambda store: Fleet(store=store, temporal=7233), "must be an address"),
        (lambda store: Fleet(store=store, task_queue=""), "task_queue"),
        (lambda store: Fleet(store=store, takeover=0), "takeover"),
        (lambda store: Fleet(store=store).flow(len), "Name the flow"),
    ],
)
def test_a_wrong_setting_names_the_fix(store, make, complaint):
    with pytest.raises(ConfigError, match=complaint):
        make(store)
