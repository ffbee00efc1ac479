"""A pytest plugin that removes costs which every test would pay, and the pauses that they cause."""

import gc
import os
import shutil
import ssl
import sys
from contextlib import ExitStack

import pytest

from tests.support import fork_server

MEMORY = "/dev/shm"
_frozen_modules = 0


def pytest_configure(config):
    gc.set_threshold(50_000, 20)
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
    """One more than the cores, since some tests mostly wait. Each worker imports everything."""
    return min((yield) + 1, 8)


def pytest_collection_finish():
    _freeze_imports()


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
