"""Values, times and costs as text that is safe to show in any view."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from ..core.values.changes import FileChanges, some_of
from ..core.values.events import Retrying
from ..core.values.text import shorten, to_plain, to_text
from ..core.values.usage import Usage

_ROLLBACKS_SHOWN = 3
# Control codes, marks that reorder text, and surrogates, which cannot be encoded.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Spell out the characters that a terminal would obey, keeping line breaks and tabs."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(value: Any, limit: int = 200) -> str:
    """Return the start of any value as one line, with control codes escaped."""
    text = to_text(value)
    line = escape_controls(" ".join(text[: limit * 2].split()))
    return line if len(line) <= limit and len(text) <= limit * 2 else line[: limit - 1] + "…"


def pretty_text(value: Any) -> str:
    """Return a value as text, with JSON laid out one field to a line."""
    text = to_text(value)
    if isinstance(value, str) or not text.startswith(("{", "[")):
        return text
    plain = to_plain(value)
    return (
        json.dumps(plain, ensure_ascii=False, indent=2) if isinstance(plain, dict | list) else text
    )


def format_author(name: str, model: str) -> str:
    return f"{name} ({model})" if model else name


def format_score(score: float | None) -> str:
    """Return a score with at most three decimals, or with three digits if it is small."""
    if score is None:
        return ""
    return f"{score:.3g}" if abs(score) < 1 else f"{round(score, 3):g}"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if seconds < 0.00995 else 0}f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"


def format_cost(cost: float | None) -> str:
    if cost is None:
        return "unknown"
    if 0 < cost < 0.00005:
        return "<$0.0001"
    return f"${cost:,.2f}" if cost >= 10 else f"${cost:.4f}"


def format_usage(usage: Usage) -> str:
    """Return tokens and cost in a few words, or an empty string if nothing was spent."""
    about = "~" if usage.estimated else ""
    tokens = usage.total_tokens and f"{about}{usage.total_tokens:,} tokens"
    return ", ".join(part for part in (tokens, usage.cost and format_cost(usage.cost)) if part)


def format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {to_text(error)}".removesuffix(": ")


def format_retry(event: Retrying) -> str:
    when = f" in {format_duration(event.wait)}" if event.wait else ""
    return f"retrying{when} after {format_error(event.error)}"


def changed_lines(changes: FileChanges | None, limit: int) -> list[str]:
    """Return for a terminal the first changed lines of a cycle's files, under each file's name."""
    if changes is None:
        return []
    lines = []
    for kind, line in diff_lines(changes.excerpt(10_000)):
        if kind == "file":
            lines.append(line.rpartition(" b/")[2].rstrip('"') + ":")
        elif kind in ("added", "removed", "note"):
            lines.append(line)
    shown = [shorten(escape_controls(line.expandtabs(4).rstrip()), 200) for line in lines[:limit]]
    if len(lines) > limit:
        shown.append(f"(and more, in {format_count(len(changes.files), 'file')})")
    return shown


def displaced_lines(changes: FileChanges | None, folder: object = "FOLDER") -> list[str]:
    """Say what the latest rollbacks took out of a folder, and how to have it."""
    if changes is None or not changes.displaced:
        return []
    command = f"loopwright snapshots {shlex.quote(str(folder))}"
    displaced = list(changes.displaced.items())
    lines = [
        f"Taken back: changes to {some_of(paths)}. "
        f"`{command} --restore {snapshot} --to NEW_FOLDER` has them."
        for snapshot, paths in displaced[-_ROLLBACKS_SHOWN:]
    ]
    if earlier := {path for _, paths in displaced[:-_ROLLBACKS_SHOWN] for path in paths}:
        lines.insert(0, f"Taken back: changes to {some_of(sorted(earlier))}. See `{command}`.")
    return lines


def diff_lines(diff: str) -> Iterator[tuple[str, str]]:
    """Yield each line of git's diff after its kind: file, header, added, removed, same or note."""
    is_in_hunk = False
    for line in diff.split("\n"):
        if line.startswith("diff --git "):
            is_in_hunk = False
            yield "file", line
        elif line.startswith(("@@", "\\")):
            is_in_hunk = True
            yield "header", line
        elif is_in_hunk:
            yield {"+": "added", "-": "removed", " ": "same"}.get(line[:1], "note"), line
        else:
            yield "header" if line.startswith(("index ", "--- ", "+++ ")) else "note", line
