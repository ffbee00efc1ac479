"""Loading litellm so that it downloads nothing, prints nothing and leaves the process as it was.

The application may use litellm too. So its global settings are left alone, and what must differ
for our requests depends on `background.inside`. Most of that takes litellm's internals, which a
release may move. If a result could then be wrong, requests are refused. Otherwise they go on, and
a warning says what no longer holds.
A function that stands in for one of litellm's passes on any arguments, since releases add them.
"""

from __future__ import annotations

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial, partialmethod
from importlib import import_module
from itertools import dropwhile, takewhile
from pathlib import Path
from threading import Lock
from types import MappingProxyType
from typing import Any

from ..core.runtime.background import stop_at_exit
from ..core.values.errors import ConfigError
from ..core.values.warnings import warn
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
_ENCODINGS = {  # those that litellm counts with, and the names of their files in tiktoken's cache
    "o200k_base": "fb374d419588a4632f3f557e76b4b70aebbca790",
    "o200k_harmony": "fb374d419588a4632f3f557e76b4b70aebbca790",
    "p50k_base": "ec7223a39ce59f226a68acc30dc1af2788490e15",
}

# The providers' own finish reasons in the current request, before litellm makes them "stop".
finish_reasons: ContextVar[list[str] | None] = ContextVar("loopwright_finishes", default=None)

# litellm's global settings that would change what a request gets, each with its value when off.
CHANGE_RESULTS: Mapping[str, Any] = {
    "cache": None,
    "model_fallbacks": None,
    "model_alias_map": {},
    "drop_params": False,
    "modify_params": False,
    "num_retries": None,
}
# Those that say where a request goes, and who is asking.
IDENTIFY: Mapping[str, Any] = {"api_base": None, "headers": None, "organization": None}
# The global settings that the current request sees in the place of the application's.
hidden_globals: ContextVar[Mapping[str, Any]] = ContextVar(
    "loopwright_hidden_globals", default=MappingProxyType({})
)

_lock = Lock()
_lost: list[str] = []  # what may happen because a step failed, until it has been said


def load() -> Any:
    """Return the litellm module. The first call blocks for seconds."""
    with _lock:
        litellm = _load()
        try:
            _record_finish_reasons()
        except (AttributeError, ImportError, LookupError) as error:
            raise ConfigError(
                "This release of litellm has changed inside, so a broken reply could pass for a "
                "whole one. Upgrade loopwright, or install an earlier litellm."
            ) from error
    return litellm


@cache
def _load() -> Any:
    first = "litellm" not in sys.modules
    tiktoken_cache = os.environ.get("TIKTOKEN_CACHE_DIR")
    with _environment(_WHILE_IMPORTING if first else {}), _fewer_collections():
        litellm: Any = import_module("litellm")
        if first:
            litellm.disable_hf_tokenizer_download = True
            _try(_read_beta_headers, "it may download a list of Anthropic's beta headers")
    if first and tiktoken_cache is not None:
        _try(_read_encodings, "it may download tokenizers")
        os.environ["TIKTOKEN_CACHE_DIR"] = tiktoken_cache
    for module in _PRINT_BANNERS:
        _try(partial(_silence_banners, module), "it may print banners")
    _try(_silence_logs, "it may print its log")
    _hide_globals(litellm)
    _try(_keep_bedrock_order, "Claude's thoughts may go back to Bedrock out of order")
    _try(_separate_callbacks, "your litellm callbacks may be dropped")
    _try(partial(_separate_clients, litellm), "closing litellm's clients may break requests")
    stop_at_exit()
    return litellm


def _try(step: Callable[[], None], otherwise: str) -> None:
    try:
        step()
    except Exception:
        logging.getLogger("loopwright").info("Skipped a step in setting up litellm", exc_info=True)
        _lost.append(otherwise)


def warn_of_lost_patches() -> None:
    """Say what may go wrong because litellm's internals have moved. Call it outside its thread."""
    if _lost:
        lost = dict.fromkeys(_lost)
        _lost.clear()
        warn(
            f"This release of litellm has changed inside, so {' and '.join(lost)}. "
            "Upgrade loopwright, or install an earlier litellm."
        )


def _hide_globals(litellm: Any) -> None:
    """Let `hidden_globals` stand in for litellm's global settings, in our requests alone.

    Most have no argument that overrides them, and the application's own requests may be under way,
    so we cannot switch them off for a moment. A module's class may have properties, though.
    """

    def setting(name: str) -> property:
        def get(module: Any) -> Any:
            hidden = hidden_globals.get()
            return hidden[name] if name in hidden else vars(module)[name]

        def put(module: Any, value: Any) -> None:
            vars(module)[name] = value

        return property(get, put)

    names = [name for name in (*CHANGE_RESULTS, *IDENTIFY) if name in vars(litellm)]
    if names:
        litellm.__class__ = type("module", (type(litellm),), {n: setting(n) for n in names})


@cache
def _record_finish_reasons() -> None:
    """Note each word that litellm looks up as a finish reason. Most streams keep no other trace."""

    class Recording(dict[str, str]):
        def get(self, word: str, default: Any = None, /) -> Any:
            if (seen := finish_reasons.get()) is not None:
                seen.append(str(word))
            return super().get(word, default)

    helpers: Any = import_module("litellm.litellm_core_utils.core_helpers")
    table = "_FINISH_REASON_MAP"
    setattr(helpers, table, Recording(getattr(helpers, table)))
    heard: list[str] = []
    token = finish_reasons.set(heard)
    helpers.map_finish_reason("end_turn")
    finish_reasons.reset(token)
    if not heard:
        raise LookupError("finish reasons are no longer looked up in that table")


def _keep_bedrock_order() -> None:
    """Stop litellm from moving thoughts to the front. Text after a call, Bedrock does refuse."""
    factory = vars(import_module("litellm.litellm_core_utils.prompt_templates.factory"))
    sort = factory[name := "_sort_bedrock_assistant_content_blocks"]

    def sort_if_needed(blocks: list[dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
        from_a_call = dropwhile(lambda block: "toolUse" not in block, blocks)
        is_fit = background.inside.get() and not any("text" in block for block in from_a_call)
        return blocks if is_fit else sort(blocks, *args, **kwargs)

    factory[name] = sort_if_needed


def _read_beta_headers() -> None:
    """Read now, from the bundled copy, what the first Anthropic request would download."""
    import_module("litellm.anthropic_beta_headers_manager").get_provider_name("anthropic")


def _read_encodings() -> None:
    """Load the bundled encodings, so that litellm needs tiktoken's cache no longer.

    It points that cache at its own folder. With the application's back, it would download them.
    """
    bundled = import_module("litellm.litellm_core_utils.default_encoding")
    for name, file in _ENCODINGS.items():
        if Path(os.environ["TIKTOKEN_CACHE_DIR"], file).exists():
            bundled.tiktoken.get_encoding(name)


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


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Keep the collector from going over litellm again and again while it is imported.

    litellm does the same, but only in a process with one thread, and we import it on a second.
    """
    before = gc.get_threshold()
    during = (1_000_000, *before[1:])
    if 0 < before[0] < during[0]:
        gc.set_threshold(*during)
    try:
        yield
    finally:
        if gc.get_threshold() == during:  # or the application has set its own meanwhile
            gc.set_threshold(*before)


def _silence_banners(module: str) -> None:
    def print_for_others(*args: Any, **kwargs: Any) -> None:
        if not background.inside.get():
            print(*args, **kwargs)

    vars(import_module(f"litellm.litellm_core_utils.{module}"))["print"] = print_for_others


def _silence_logs() -> None:
    # Its own handler writes to the terminal. Records still reach the application's handlers,
    # and this one too once somebody sets a level to debug litellm.
    logger = logging.getLogger("LiteLLM")
    handler = import_module("litellm._logging").handler
    handler.addFilter(lambda record: bool(logger.level) or not background.inside.get())


def _separate_callbacks() -> None:
    """Give our loop its own callback worker: the global one can serve only one loop at a time."""
    module = import_module("litellm.litellm_core_utils.logging_worker")
    shared = module.GLOBAL_LOGGING_WORKER

    def new_worker() -> Any:
        worker = type(shared)()
        # Or a forked process would run, at its exit, the callbacks that its parent has yet to.
        os.register_at_fork(after_in_child=partial(atexit.unregister, worker._flush_on_exit))
        return worker

    ours = _divert(type(shared), new_worker, "ensure_initialized_and_enqueue")
    background.close_at_exit(lambda: ours().flush())


def _separate_clients(litellm: Any) -> None:
    """Keep our connections out of the cache that litellm and the application close at will."""
    kind = type(litellm.in_memory_llm_clients_cache)
    close_cached = litellm.close_litellm_async_clients
    ours = _divert(kind, kind, "get_cache", "set_cache")

    async def close() -> None:
        shared = litellm.in_memory_llm_clients_cache
        theirs = shared.cache_dict
        shared.cache_dict = ours().cache_dict
        try:
            await close_cached()
        finally:
            shared.cache_dict = theirs

    background.close_at_exit(close)


def _divert(kind: type, make: Callable[[], Any], *methods: str) -> Callable[[], Any]:
    """Send our requests' calls on a shared object to a twin, and return a way to get that twin.

    It is the class that is changed. litellm makes such an object at its first use, with no lock, so
    a request of the application's may yet replace the one that is there now.
    """
    twins = {os.getpid(): make()}  # a fork must leave its parent's alone

    def ours() -> Any:
        if os.getpid() not in twins:
            twins.setdefault(os.getpid(), make())
            stop_at_exit()
        return twins[os.getpid()]

    def diverted(shared: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return method(ours() if background.inside.get() else shared, *args, **kwargs)

    for name in methods:
        setattr(kind, name, partialmethod(diverted, getattr(kind, name)))
    return ours
