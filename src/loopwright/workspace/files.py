"""Five tools with which a model reads and edits the files of a workspace."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from ..core.values import checks
from ..core.values.messages import ToolCall
from ..llm.errors import ToolError
from ..llm.file_outline import file_outline
from ..llm.tools import Tool, ToolOptions, tool
from .running import current_files, declare_writes

MAX_FILE_BYTES = 10_000_000
_PAGE = 20_000  # characters
_LONGEST_LINE = 2000
_BOM = "\ufeff"


def file_tools() -> list[Tool]:
    """Return `read_file`, `list_files`, `search_files`, `edit_file` and `write_file`.

    They reach only the files of the draft: none outside the workspace, in `.git` or ignored. They
    refuse to change a protected path, and keep a file's line ends and mode. An approval of an edit,
    as by `ask_first("edit_file", "write_file")`, shows its diff.
    """
    # Each is judged only at its turn, so that its diff is of the file as it then is.
    options = ToolOptions(sequential=True, needs_workspace=True)
    editing = options | ToolOptions(preview=_preview)
    return [
        *(tool(each, **options) for each in (read_file, list_files, search_files)),
        *(tool(each, **editing) for each in (edit_file, write_file)),
    ]


def read_file(path: str, start: int = 1) -> str:
    """Read a text file.

    Args:
        path: The file, from the top of the project.
        start: The number of the first line to show, for a long file.
    """
    with _telling(path):
        return _page(_lines(_read(_located(path))), start, "lines") or "[The file is empty.]"


def list_files(pattern: str = "*", start: int = 1) -> str:
    """List the project's files.

    Args:
        pattern: A folder, or a pattern such as "*.py".
        start: The number of the first file to show, for a long list.
    """
    return _page(_matching(pattern), start, "files") or _nothing_matches(pattern)


def search_files(text: str, pattern: str = "*", start: int = 1) -> str:
    """Find the lines that contain a text. Case does not count, unless it has a capital.

    Args:
        text: The exact text to look for.
        pattern: Where to look: a file, a folder, or a pattern such as "*.py".
        start: The number of the first match to show, if there are many.
    """
    if not text:
        raise ToolError("Give a text to look for.")
    wanted = re.compile(re.escape(text), re.IGNORECASE if text.islower() else 0)
    root = current_files().path(is_tame=True)
    found = []
    if not (paths := _matching(pattern)):
        return _nothing_matches(pattern)
    for path in paths:
        try:
            content = _read(root / path)
        except (ToolError, OSError):  # a link, or no text
            continue
        for number, line in enumerate(_lines(content) if wanted.search(content) else (), 1):
            if wanted.search(line):
                found.append(f"{path}:{number}: {line.strip()[:200]}")
    return _page(found, start, "matches") or f"No line contains {text!r}."


def edit_file(path: str, old: str, new: str) -> str:
    """Replace one piece of a text file.

    Args:
        path: The file, from the top of the project.
        old: The exact text to replace. It must occur once, so add the lines round it if needed.
        new: The text to put in its place.
    """
    with _telling(path):
        target = _located(path, writing=True)
        _write(target, _edited(_read(target), old, new))
    return f"Edited {path}."


def write_file(path: str, content: str) -> str:
    """Make a text file, or replace all of one.

    Args:
        path: The file, from the top of the project.
        content: Its whole text.
    """
    with _telling(path):
        target = _located(path, writing=True)
        _write(target, _in_style_of(_text_if_any(target), content))
    return f"Wrote {path}."


def _preview(call: ToolCall) -> str:
    """Return the diff that an edit would make. One that cannot be made raises `ToolError`."""
    path = call.args["path"]
    with _telling(path):
        target = _located(path, writing=True)
        if "content" in call.args:
            after = _in_style_of(_text_if_any(target), call.args["content"])
        else:
            after = _edited(_read(target), call.args["old"], call.args["new"])
        files = current_files()
        before = target.read_bytes() if target.is_file() else b""
        name = target.relative_to(files.path(is_tame=True)).as_posix()
        return files.project.store.diff_of(name, before, _encoded(after))


# Paths


def _located(path: str, *, writing: bool = False) -> Path:
    """Return where a path leads, after every link, if that is a file of the draft."""
    declare_writes()
    files = current_files()
    root = files.path(is_tame=True)
    if "\0" in path:
        raise ToolError("A path cannot hold a null character.")
    target = Path(os.path.realpath(root / path))
    if not target.is_relative_to(root):
        raise ToolError(f"{path!r} leads out of the project. {_directions(path)}")
    name = target.relative_to(root).as_posix()
    if ".git" in name.casefold().split("/"):  # some disks ignore case
        raise ToolError(f"{path!r} is in .git, which is no part of the work.")
    if target.is_dir():
        raise ToolError(f"{path!r} is a folder. It has:\n{_page(_matching(name)[:40], 1, 'files')}")
    if files.prepare().is_ignored(name):
        raise ToolError(f"{path!r} is ignored by the project, so it is no part of the work.")
    if writing and files.project.workspace.protects(name):
        raise ToolError(f"{path!r} is protected. Do the task without changing it.")
    if writing:
        declare_writes(name)
    return target


def _matching(pattern: str) -> list[str]:
    declare_writes()
    pattern = pattern.removeprefix("./").strip("/")
    patterns = {pattern, pattern.replace("**/", ""), f"*/{pattern}", f"{pattern}/*"}
    return [
        path
        for path in current_files().prepare().paths()
        if pattern in ("", ".", path) or any(fnmatchcase(path, each) for each in patterns)
    ]


def _nothing_matches(pattern: str) -> str:
    return f"No file matches {pattern!r}. {_directions(pattern)}"


def _directions(wrong: str) -> str:
    """Lead a model from a path that it has made up to those that there are."""
    paths = _matching("*")
    parts = wrong.replace("\\", "/").split("/")
    # The longest ending first: "/home/user/app/src/a.py" means "src/a.py" sooner than "b/a.py".
    for ending in ("/".join(parts[start:]) for start in range(max(len(parts) - 20, 0), len(parts))):
        if alike := [path for path in paths if f"/{path}".endswith(f"/{ending}")]:
            return f"Did you mean {min(alike, key=len)!r}? Give the path just so."
    suffix = Path(wrong).suffix
    near = checks.nearest(wrong, [path for path in paths if path.endswith(suffix)][:2000])
    listing = f"Give a path from the project's top, which has:\n{file_outline(current_files())}"
    return f"{near} {listing}".lstrip()


@contextmanager
def _telling(path: str) -> Iterator[None]:
    """Tell the model what is wrong with its path. It cannot mend a full disk."""
    try:
        yield
    except FileNotFoundError:
        raise ToolError(f"There is no file {path!r}. {_directions(path)}") from None
    except UnicodeError:
        raise ToolError("The path or the text is not valid Unicode.") from None
    except OSError as error:
        store = current_files().project.store
        if store.is_out_of_space(error):
            raise store.failure(error) from error
        raise ToolError(f"{path!r} cannot be used: {error.strerror}.") from None


# Text


def _read(target: Path) -> str:
    """Return a file's text. Bytes that are not UTF-8 pass through an edit as they are."""
    found = target.lstat()
    if not stat.S_ISREG(found.st_mode):
        raise ToolError(f"{target.name!r} is no ordinary file.")
    if found.st_size > MAX_FILE_BYTES:
        raise ToolError(f"{target.name!r} has over {MAX_FILE_BYTES / 1e6:g} MB, which is too much.")
    content = target.read_bytes()
    if b"\0" in content:
        raise ToolError(f"{target.name!r} is binary or UTF-16. These tools take only UTF-8 text.")
    return content.decode(errors="surrogateescape")


def _text_if_any(target: Path) -> str:
    return _read(target) if os.path.lexists(target) else ""


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _write(target: Path, text: str) -> None:
    content = _encoded(text)
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists() and target.stat().st_nlink > 1:  # its other name may be outside
        mode = target.stat().st_mode
        target.unlink()
        target.touch()
        target.chmod(stat.S_IMODE(mode))
    target.write_bytes(content)


def _lines(text: str) -> list[str]:
    lines = text.removeprefix(_BOM).replace("\r\n", "\n").split("\n")
    return lines if lines[-1] else lines[:-1]


def _with_line_ends_of(model: str, text: str) -> str:
    is_crlf = model.count("\r\n") * 2 > model.count("\n")
    return re.sub(r"\r?\n", "\r\n" if is_crlf else "\n", text) if "\n" in model else text


def _in_style_of(before: str, text: str) -> str:
    text = _with_line_ends_of(before, text)
    return _BOM + text.removeprefix(_BOM) if before.startswith(_BOM) else text


def _edited(text: str, old: str, new: str) -> str:
    if not old:
        raise ToolError("old is empty. Give the text to replace, or use write_file.")
    # The model was shown every line end as "\n".
    pattern = re.compile(r"\r?\n".join(map(re.escape, re.split(r"\r?\n", old))))
    match = pattern.search(text)
    if match is None:
        raise ToolError("old is not in the file. Read it, and copy the text with its spaces.")
    if pattern.search(text, match.start() + (2 if match[0].startswith("\r\n") else 1)):
        raise ToolError("old is in the file more than once. Add the lines round it.")
    new = _with_line_ends_of(match[0] if "\n" in match[0] else text, new)
    return text[: match.start()] + new + text[match.end() :]


def _page(lines: Sequence[str], start: int, what: str) -> str:
    start = max(start, 1)
    if lines and start > len(lines):
        raise ToolError(f"There are only {len(lines)} {what}.")
    shown: list[str] = []
    room = _PAGE
    for line in lines[start - 1 :]:
        if len(line) > _LONGEST_LINE:
            line = f"{line[:_LONGEST_LINE]}[and {len(line) - _LONGEST_LINE:,} more characters]"
        if (room := room - len(line) - 1) < 0:
            last = start + len(shown) - 1
            shown.append(
                f"[{start} to {last} of {len(lines)} {what}. Go on with start={last + 1}.]"
            )
            break
        shown.append(line)
    return _encoded("\n".join(shown)).decode(errors="replace")
