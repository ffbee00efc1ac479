"""The error for a request that a replaying cache lacks, with a diff from the nearest entry.

After a prompt is edited, every row of a dataset misses. So the folder is read once and indexed by
line, and a miss compares itself only with the few entries that share its rarest lines.
"""

from __future__ import annotations

import json
from collections import defaultdict
from contextlib import suppress
from itertools import chain, islice
from threading import Lock

from ..core.layers.cache import Cache, CacheEntry, read_entry
from ..core.values.errors import CacheMissError, StoreError
from ..core.values.text import shorten

_CANDIDATES = 50


def miss_error(cache: Cache, path: str, request: CacheEntry) -> CacheMissError:
    """It reads files, so call it in a thread."""
    from difflib import unified_diff  # few programs get here

    now = _lines(request)
    if (key := _index_of(cache).nearest(now)) is None:
        found = "The folder holds no entries."
    else:
        diff = unified_diff(_recorded(cache, key), now, "recorded", "now", n=1, lineterm="")
        changes = shorten("\n".join(diff), 3_000) or "(only in a key, or in the file's name)"
        found = f"It differs from the nearest recorded request like this:\n{changes}"
    return CacheMissError(
        f"The cache {str(cache.folder)!r} has no reply for the request of {path!r}. If the "
        f'change is meant, record it with mode="use". {found}'
    )


class _Index:
    """A folder's requests. It holds hashes of their lines, and none of their text."""

    def __init__(self, cache: Cache) -> None:
        self._lines_by_key: dict[str, frozenset[int]] = {}
        self._keys_by_line: dict[int, list[str]] = defaultdict(list)
        for path in sorted(cache.folder.glob("*.json")):
            if lines := frozenset(map(hash, _recorded(cache, path.stem))):
                self._lines_by_key[path.stem] = lines
            for line in lines:
                self._keys_by_line[line].append(path.stem)

    def nearest(self, lines: list[str]) -> str | None:
        wanted = frozenset(map(hash, lines))
        rarest_first = sorted((self._keys_by_line.get(hash(line), []) for line in lines), key=len)
        candidates = islice(chain(*rarest_first, self._lines_by_key), _CANDIDATES)
        return min(candidates, key=lambda key: len(self._lines_by_key[key] ^ wanted), default=None)


_lock = Lock()
_latest: dict[tuple[str, int], _Index] = {}  # one index, by its folder and when that last changed


def _index_of(cache: Cache) -> _Index:
    try:
        state = str(cache.folder), cache.folder.stat().st_mtime_ns
    except OSError:
        return _Index(cache)
    with _lock:
        if state not in _latest:
            _latest.clear()
            _latest[state] = _Index(cache)
        return _latest[state]


def _recorded(cache: Cache, key: str) -> list[str]:
    with suppress(StoreError):
        if entry := read_entry(cache, key):
            return _lines(entry.get("request"))
    return []


def _lines(request: object) -> list[str]:
    """Return a request with a line for each line of its texts, and no control characters."""
    text = json.dumps(request, indent=1, ensure_ascii=False).replace("\\n", "\n")
    return [
        line if line.isprintable() else "".join(c if c.isprintable() else "?" for c in line)
        for line in text.split("\n")
    ]
