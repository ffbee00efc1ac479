"""A folder of recorded model replies, and the samples by which equal requests are told apart."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, get_args
from weakref import WeakKeyDictionary

from ..kernel.call import Call
from ..kernel.scope import Key
from ..values import checks
from ..values.errors import ConfigError, StoreError
from ..values.snapshot import fingerprint
from ..values.span import UNPLANNED
from ..values.warnings import warn

FORMAT = 1
Mode = Literal["use", "replay", "refresh"]
CacheEntry = dict[str, Any]


class Cache:
    """Model replies, kept as JSON files in a folder. Pass it to a call as `cache=`.

    A request that was recorded before is answered from its file, and spends nothing. Parallel
    candidates, cycles and attempts each keep a reply of their own. Failures are not recorded.

    Args:
        mode: `"use"` records what is missing. `"replay"` never asks a model, and raises
            `CacheMissError` instead. `"refresh"` asks every time, and records anew.
    """

    def __init__(self, folder: str | os.PathLike[str], mode: Mode = "use") -> None:
        from pathlib import Path  # slow to import, and most programs have no cache

        checks.choice("mode", mode, get_args(Mode))
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise ConfigError(f'folder must be a path, such as Cache("replies"), not {folder!r}.')
        self.folder = Path(folder).expanduser().absolute()
        self.mode = mode
        if self.folder.is_file():
            raise ConfigError(f"The cache {str(self.folder)!r} is a file. Name a folder.")

    def __repr__(self) -> str:
        return f"Cache({str(self.folder)!r}, mode={self.mode!r})"


CACHE: Key[Cache | None] = Key(None)


def sample_of(call: Call, beneath: int = 0) -> list[str]:
    """Return what tells a call's requests from equal ones elsewhere in its run.

    A counter would depend on timing, and the call's whole path would change with every edit of
    the flow. So only the rounds, branches and repetitions round the call count, up to the call
    whose depth is `beneath`.
    """
    sample: list[str] = []
    for each in call.lineage():
        if each.parent is not None and each.depth > beneath:
            sample[:0] = _repetitions(each, each.parent)
    return sample


def _repetitions(call: Call, parent: Call) -> Iterator[str]:
    word, number, index = call.span.place
    yield from (f"{word} {number}" for word, number, _ in call.span.outer if number)
    if index == UNPLANNED:
        yield f"call {number}"
    elif call.span.is_branch and (item := _item_name(call, parent, number)):
        yield item
    elif number and (word, number) != ("attempt", 1):  # so that adding a retry loses nothing
        yield f"{word} {number}".strip()
    if earlier := sum(part.name == call.agent.name for part in parent.parts[: max(index, 0)]):
        yield f"repeat {earlier}"


_item_names: WeakKeyDictionary[Call, list[str]] = WeakKeyDictionary()


def _item_name(call: Call, parent: Call, number: int) -> str | None:
    """Name an item of a list by its content, so that adding or moving items loses nothing."""
    items = parent.message
    if not isinstance(items, list | tuple) or not 0 < number <= len(items):
        return None
    if items[number - 1] is not call.message:
        return None
    if parent not in _item_names:
        seen: Counter[str] = Counter()
        names = _item_names[parent] = []
        for check in map(fingerprint, items):
            seen[check] += 1
            names.append(f"item {check[:12]} {seen[check]}")
    return _item_names[parent][number - 1]


def read_entry(cache: Cache, key: str) -> CacheEntry | None:
    """Return the entry under a key, or raise `StoreError` if its file is unusable."""
    path = cache.folder / f"{key}.json"
    try:
        entry = json.loads(path.read_bytes())
        version = entry["version"]
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise damaged(cache, key, error) from None
    if version != FORMAT:
        raise StoreError(
            f"The cache entry {str(path)!r} has format {version!r}, and this release reads format "
            f"{FORMAT}. Upgrade loopwright."
        )
    return dict(entry)


def damaged(cache: Cache, key: str, cause: Exception) -> StoreError:
    return StoreError(
        f"The cache entry {cache.folder / key!s}.json cannot be read ({type(cause).__name__}). "
        'Restore the file, delete it, or record it anew with mode="refresh".'
    )


def write_entry(cache: Cache, key: str, entry: CacheEntry) -> None:
    """Write an entry whole or not at all. A failure only warns: the reply has been paid for."""
    text = json.dumps({"version": FORMAT, **entry}, indent=1, ensure_ascii=False)
    draft = cache.folder / f".{os.urandom(8).hex()}.tmp"
    try:
        cache.folder.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(f"{text}\n".encode(errors="backslashreplace"))
        draft.replace(cache.folder / f"{key}.json")
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        warn(
            f"A reply could not be written to the cache {str(cache.folder)!r} ({error.strerror}), "
            "so it will be paid for again. Name a folder that can be written to."
        )
