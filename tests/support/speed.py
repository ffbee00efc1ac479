"""A pytest plugin that removes costs which every test would pay, and the pauses that they cause."""

import gc
import os
import pickle
import shutil
import ssl
import sys
from contextlib import ExitStack, suppress
from importlib import import_module

import pytest

from tests.support import fork_server

MEMORY = "/dev/shm"
# The tests that load litellm, which costs each worker that does so several seconds.
_USE_LITELLM = (
    "tests/examples/test_batch.py",
    "tests/examples/test_refine.py",
    "tests/llm/test_handoff.py",
    "tests/llm/test_providers.py",
    "tests/models/",
    "tests/test_benchmarks.py::test_our_workloads",
)
_LONGEST = "tests/test_benchmarks.py::test_a_tiny_soak"  # it waits long, so must not be last
_frozen_modules = 0


def pytest_configure(config):
    gc.set_threshold(500_000)  # until the tests are collected, which leaves little garbage
    stack = ExitStack()
    stack.enter_context(fork_server.serving())
    config.add_cleanup(stack.close)
    if config.option.markexpr == "release":  # those tests download, and fill whole environments
        return
    # A store syncs after each step, which on a busy disk can take longer than a test's deadline.
    if os.access(MEMORY, os.W_OK) and shutil.disk_usage(MEMORY).free > 2**31:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", MEMORY)
    # Each HTTP client would parse every root certificate. From a folder they are read on demand.
    if folder := ssl.get_default_verify_paths().capath:
        os.environ.pop("SSL_CERT_FILE", None)
        os.environ["SSL_CERT_DIR"] = folder


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since some tests mostly wait. Each worker collects them all."""
    return min((yield) + 1, 8)


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session):
    """Have each worker compile another share of the files, and find the rest compiled.

    In a fresh clone, all would otherwise compile each file and library at the same moment.
    """
    config = session.config
    worker = getattr(config, "workerinput", None)
    if worker is None or config.args_source is not config.ArgsSource.TESTPATHS:
        return
    files = sorted(config.rootpath.glob("tests/**/test_*.py"))
    number = int(worker["workerid"].removeprefix("gw"))
    for file in files[number :: worker["workercount"]]:
        parts = file.relative_to(config.rootpath).with_suffix("").parts
        with suppress(Exception, pytest.skip.Exception):  # collecting it will report that
            import_module(".".join(parts))


def pytest_collection_modifyitems(items):
    """Put these tests first. One worker gets them all, since others steal from the end."""
    items.sort(key=lambda item: not item.nodeid.startswith((*_USE_LITELLM, _LONGEST)))


@pytest.hookimpl(wrapper=True)
def pytest_report_to_serializable():
    """Send a report as one value: xdist would encode each of its fields in Python."""
    return {"pickled": pickle.dumps((yield))}


@pytest.hookimpl(tryfirst=True)
def pytest_report_from_serializable(data):
    """Unpack it in place, for pytest's own hook to read."""
    data.update(pickle.loads(data.pop("pickled")))


def pytest_collection_finish():
    _freeze_imports()
    # A run's tree is cyclic. Collecting it costs half as much while it is in the CPU's cache.
    gc.set_threshold(2_000, 10, 100)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown():
    _freeze_imports()


def _freeze_imports():
    """Hide newly imported libraries from the collector: a pass over them takes up to a second."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 200:
        _frozen_modules = len(sys.modules)
        gc.collect()  # so that what has leaked until now still warns
        gc.freeze()
