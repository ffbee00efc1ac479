import inspect
import os
import shlex
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from loopwright.stores import SQLiteStore
from tests.support.steady_clock import steady
from tests.support.thinning import thinned

# A shell starts background jobs with SIGINT ignored. Our child processes would inherit that, and
# the tests of Ctrl-C would wait for ever.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def snapshots_apart(tmp_path_factory):
    """Keep the snapshots of the tests' workspaces out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOPWRIGHT_SNAPSHOTS", str(tmp_path_factory.mktemp("snapshots")))
        yield


@pytest.fixture(scope="session")
def empty_store_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "runs.db"
    # In a thread, since a module's async fixture may hold this one's event loop.
    with SQLiteStore(path) as store, ThreadPoolExecutor() as pool:
        pool.submit(anyio.run, store.runs).result()
    return path.read_bytes()


@pytest.fixture
def empty_store_file(tmp_path, empty_store_bytes):
    """A store with no runs. Creating its tables anew would take as long as a usual test."""
    path = tmp_path / "runs.db"
    path.touch(0o600)
    path.write_bytes(empty_store_bytes)
    return path


@pytest.fixture
def plain_pytest(tmp_path_factory, monkeypatch):
    """Have the `pytest` that a workspace runs skip the installed plugins, which take a second."""
    script = tmp_path_factory.mktemp("bin") / "pytest"
    words = shlex.join([sys.executable, "-P", "-m", "pytest", "--disable-plugin-autoload"])
    script.write_text(f'#!/bin/sh\nexec {words} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent), prepend=os.pathsep)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """This comes after `-k` and `-m`, so that the pairs meet among the tests that do run."""
    items[:] = thinned(items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    """Give a marked test the steady clock. One with an async fixture has its loop already."""
    if item.get_closest_marker("steady_clock") and inspect.iscoroutinefunction(item.obj):
        item.funcargs["anyio_backend"] = steady(item.funcargs["anyio_backend"])
