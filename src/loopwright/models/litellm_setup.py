"""Loading litellm so that it downloads nothing, prints nothing and leaves the process as it was.

The application may use litellm too. So its global settings are left alone, and what must differ
for our requests depends on `background.inside`.
"""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from itertools import takewhile
from threading import Lock
from typing import Any

from . import background

_WHILE_IMPORTING = {
    "LITELLM_MODE": "PRODUCTION",  # or it loads .env files
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
_OWN_WARNINGS = {
    ".*`ReadOnly` qualifier.*",
    ".*Accessing the.*attribute on the instance is deprecated.*",
    ".*conflict with protected namespace.*",
}
_PRINT_BANNERS = ("exception_mapping_utils", "get_llm_provider_logic")

_lock = Lock()


def load() -> Any:
    """Return the litellm module. The first call blocks for seconds."""
    with _lock:
        return _load()


@cache
def _load() -> Any:
    first = "litellm" not in sys.modules
    with _environment(_WHILE_IMPORTING if first else {}):
        litellm: Any = import_module("litellm")
        if first:
            litellm.disable_hf_tokenizer_download = True
            # Read now, from the bundled copy, what the first Anthropic request would download.
            import_module("litellm.anthropic_beta_headers_manager").get_provider_name("anthropic")
    _silence()
    _separate_callbacks()
    background.closers.append(litellm.close_litellm_async_clients)
    background.stop_at_exit()
    return litellm


def keep_warning_filters() -> None:
    """Put back litellm's filters for warnings about its own code, if they no longer hold.

    pytest resets the filters for each test, and where warnings are errors every stream would fail.
    """
    first = takewhile(lambda entry: entry[0] != "error", warnings.filters)
    for pattern in _OWN_WARNINGS - {getattr(entry[1], "pattern", None) for entry in first}:
        warnings.filterwarnings("ignore", pattern)


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _silence() -> None:
    def print_for_others(*args: Any, **kwargs: Any) -> None:
        if not background.inside.get():
            print(*args, **kwargs)

    for name in _PRINT_BANNERS:
        vars(import_module(f"litellm.litellm_core_utils.{name}"))["print"] = print_for_others

    # Its own handler writes to the terminal. Records still reach the application's handlers,
    # and this one too once somebody sets a level to debug litellm.
    logger = logging.getLogger("LiteLLM")
    handler = import_module("litellm._logging").handler
    handler.addFilter(lambda record: bool(logger.level) or not background.inside.get())


def _separate_callbacks() -> None:
    """Give our loop its own callback worker: the global one can serve only one loop at a time."""
    module = import_module("litellm.litellm_core_utils.logging_worker")
    shared, ours = module.GLOBAL_LOGGING_WORKER, module.LoggingWorker()
    theirs = shared.ensure_initialized_and_enqueue

    def enqueue(*args: Any, **kwargs: Any) -> None:
        chosen = ours.ensure_initialized_and_enqueue if background.inside.get() else theirs
        chosen(*args, **kwargs)

    shared.ensure_initialized_and_enqueue = enqueue
    background.closers.append(ours.flush)
