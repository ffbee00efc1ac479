"""Parameters as text: a TOML file, and `KEY=VALUE`."""

from __future__ import annotations

import io
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from inspect import cleandoc
from itertools import groupby
from pathlib import Path
from textwrap import wrap
from typing import Any

from ...values.errors import ConfigError
from ...values.redaction import redact
from .copying import Change
from .keys import AnyAgent, Parameter, Parameters
from .kinds import accepts, describe

FORMAT = 1
_FORMAT_KEY = "loopwright-format"  # no argument can have a hyphen in its name
_LARGEST = 1_000_000  # bytes
_NONE = {"none": True}  # TOML has no null
_WORDS_FOR_NONE = ("none", "null")
_SYNTAX_FIXES = (  # by a pattern for the parser's message and the line
    ("[\u201c\u201d\u2018\u2019]", 'Type straight quotes, ", in place of the curly ones.'),
    ("[\u00a0\u200b\u202f]", "The line has a special space, as from a web page. Type it anew."),
    ("```", "Delete this line, which belongs to Markdown."),
    ("overwrite|twice|Duplicate|redefine|mutate", "Give each key and each [heading] only once."),
    (r"Unescaped|hex value", "Write a backslash twice, or put the text between ''' and '''."),
    (r"= *(True|False|TRUE|FALSE)\b", "Write true and false in lower case."),
    (r"= *(None|none|null)\b", "Write none as {none = true}."),
    (r"= *\d+,\d", "Write a number with a point and no commas, as in 0.5."),
    ("Unterminated|Illegal character", 'End the text with the quotes that began it: " or """.'),
    ("array", 'Write a list as ["one", "two"].'),
    ("", 'Write each parameter as key = value, with a text in quotes: model = "openai/gpt-5.6".'),
)


def as_toml(flow: AnyAgent) -> str:
    """Return the text of a flow's parameters file."""
    import tomlkit

    document = tomlkit.document()
    _comment(document, f"The parameters of {flow.name!r}. One that is left out keeps its value.")
    document.add(_FORMAT_KEY, FORMAT)
    listed = Parameters(flow).listed()
    own_keys = {each.key for each in listed if not each.label}
    # Keys before the first heading are whole. A heading cannot have the name of one of them.
    headed = [("" if each.label in own_keys else each.label, each) for each in listed]
    headed.sort(key=lambda pair: bool(pair[0]))
    for heading, group in groupby(headed, key=lambda pair: pair[0]):
        table: Any = tomlkit.table() if heading else document
        for index, (_, each) in enumerate(group):
            if index or not heading:
                table.add(tomlkit.nl())
            for sentence in _explanation(each):
                _comment(table, sentence)
            name = ".".join(each.path) if heading else each.key
            table.add(name, _item(each.shown, is_prompt="prompt" in each.path[-1]))
        if heading:
            document.add(heading, table)
    return tomlkit.dumps(document)


def changes_in_file(
    parameters: Parameters, path: str | os.PathLike[str], others: Sequence[Parameters] = ()
) -> list[Change]:
    """Read a parameters file. Each error names its line."""
    table, place_of = read_table(path)
    return changes_in_table(parameters, others, table, place_of)


def read_table(
    path: str | os.PathLike[str],
) -> tuple[dict[str, Any], Callable[[tuple[str, ...]], str]]:
    """Return a file's TOML, and a function that names the line of the keys that it is given."""
    text = _read(Path(path))
    if not text.strip():  # as `>` leaves it when the command fails
        raise ConfigError(f"{path} is empty. `loopwright parameters FLOW` writes a full one.")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(redact(_syntax_error(path, text, error))) from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{path} has a value that is too deep or too long to read.") from None
    if table.pop(_FORMAT_KEY, FORMAT) != FORMAT:
        raise ConfigError(
            f"{path} is not in format {FORMAT}, as its {_FORMAT_KEY} shows. Upgrade loopwright."
        )
    return table, partial(_place, path, text)


def changes_in_option(
    parameters: Parameters, option: str, others: Sequence[Parameters] = ()
) -> list[Change]:
    """Read `KEY=VALUE`. A value is written as in a file, but a text needs no quotes."""
    key, equals, text = option.partition("=")
    if not equals:
        raise ConfigError(redact(f"--set takes KEY=VALUE, such as cycles=3, not {option!r}."))
    try:
        [value] = tomllib.loads(f"value = {text}").values()
    except (ValueError, RecursionError):
        value = {"true": True, "false": False}.get(text.lower(), text)
    if (known := parameters.get(key := key.strip())) and accepts(known.hint, text):
        if known.owner and accepts(known.hint, None) and _says_none(text):
            raise ConfigError(
                f"--set {option} can mean two things. Write '{key}={{none=true}}' for no value, "
                f"or '{key}=\"{text}\"' for that text."
            )
        # A prompt may look like a number, or begin with a quotation and go on with a #.
        is_cut = isinstance(value, str) and not text.endswith(("'", '"'))
        if is_cut or not accepts(known.hint, _with_nones(value)):
            value = text
    return changes_in_table(parameters, others, {key: value}, lambda _: "--set")


def changes_in_table(
    parameters: Parameters,
    others: Sequence[Parameters],
    table: Mapping[str, Any],
    place_of: Callable[[tuple[str, ...]], str],
) -> list[Change]:
    """Return the changes in a table, without those that are meant only for the `others`."""
    changes: dict[str, Change] = {}
    for steps, value in _entries([parameters, *others], table, ()):
        key = ".".join(steps)
        place = partial(place_of, steps)
        if not parameters.get(key) and any(other.get(key) for other in others):
            continue
        try:
            parameter = parameters.find(key)
        except ConfigError as error:
            # Someone who adds a line at the end of the file puts it under the last heading.
            is_own = len(steps) == 2 and steps[1] in parameters.by_key
            fix = " For the flow's own, move the line above the first [heading]." if is_own else ""
            raise ConfigError(redact(f"{place()}: {error}{fix}")) from None
        if parameter.key in changes:
            raise ConfigError(f"{place()}: {parameter.key} is given twice. Delete one of them.")
        changes[parameter.key] = Change(parameter, _understood(parameter, value), place)
    return list(changes.values())


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise ConfigError(f"{path} is over 1 MB, so it is no parameters file.")
        # Notepad may add a byte order mark, and `>` in PowerShell writes UTF-16.
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be read: {error.strerror}. `loopwright parameters FLOW` writes one."
        ) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: This is not UTF-8. Save it as UTF-8.") from None


def _entries(
    flows: Sequence[Parameters], table: Mapping[str, Any], outer: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each value with the keys that lead to it. Settings are changed one by one."""
    for name, value in table.items():
        steps = (*outer, name)
        known = next(filter(None, (flow.get(".".join(steps)) for flow in flows)), None)
        is_whole = known and not known.is_settings and accepts(known.hint, {})
        if isinstance(value, dict) and value != _NONE and not is_whole and len(steps) < 10:
            yield from _entries(flows, value, steps)
        else:
            yield steps, value


def _understood(parameter: Parameter, value: Any) -> Any:
    if isinstance(value, str) and _says_none(value) and not accepts(parameter.hint, value):
        return None
    return _with_nones(value)


def _says_none(text: str) -> bool:
    return text.lower() in _WORDS_FOR_NONE


def _with_nones(value: Any) -> Any:
    if isinstance(value, dict):
        return None if value == _NONE else {k: _with_nones(item) for k, item in value.items()}
    return list(map(_with_nones, value)) if isinstance(value, list) else value


def _place(path: Any, text: str, steps: tuple[str, ...]) -> str:
    """Name a key's line. The parser keeps none, so find the last before which the key is absent."""
    lines = text.split("\n")
    for number in range(len(lines), 0, -1):
        line = lines[number - 1].strip()
        if line.startswith("#") or not any(step in line for step in steps):
            continue
        try:
            table: Any = tomllib.loads("\n".join(lines[: number - 1]))
            for step in steps:
                table = table[step]
        except tomllib.TOMLDecodeError:  # the line is inside a text or a list
            continue
        except KeyError:
            return f"{path}, line {number}"
    return str(path)


def _syntax_error(path: Any, text: str, error: tomllib.TOMLDecodeError) -> str:
    lines = text.rstrip("\n").split("\n")
    problem, _, where = str(error).rpartition(" (at ")
    found = re.match(r"line (\d+)", where)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    if not found:  # it read to the end, so name the line where the open text or list began
        starts = [n for n, line in enumerate(lines, 1) if re.search(r"= *(\"|'|\[)", line)]
        number = next((n for n in starts[::-1] if _parses(lines[: n - 1])), number)
    seen = f"{problem} {lines[number - 1]}"
    fix = next(fix for pattern, fix in _SYNTAX_FIXES if re.search(pattern, seen))
    return f"{path}, line {number}: {problem}. {fix}"


def _parses(lines: list[str]) -> bool:
    try:
        tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError:
        return False
    return True


def _item(value: Any, *, is_prompt: bool = False, is_nested: bool = False) -> Any:
    import tomlkit

    if isinstance(value, str):
        is_long = not is_nested and (is_prompt or "\n" in value or len(value) > 80)
        return _text(value, is_long)
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(_item(each, is_nested=True) for each in value)
        return array.multiline(not is_nested and len(array.as_string()) > 60)
    if isinstance(value, dict | None):
        table = tomlkit.inline_table()
        for name, each in (_NONE if value is None else value).items():
            table.append(name, _item(each, is_nested=True))
        return table
    return tomlkit.item(value)


def _text(value: str, is_long: bool) -> Any:
    import tomlkit

    # JSON's escapes are all TOML 1.0. tomlkit's include \e, which Python's own parser refuses.
    lines = [json.dumps(line, ensure_ascii=False)[1:-1] for line in value.split("\n")]
    lines = [re.sub("[\x7f-\x9f]", lambda c: f"\\u{ord(c[0]):04x}", line) for line in lines]
    if not is_long:
        return tomlkit.string("\\n".join(lines), escape=False)
    # A quote needs its backslash only where it could end the text.
    body = re.sub(r'\\(?:\\|"(?!\\"|\Z))', lambda m: m[0].replace('\\"', '"'), "\n".join(lines))
    return tomlkit.string(f"\n{body}", multiline=True, escape=False)


def _comment(table: Any, text: str) -> None:
    import tomlkit

    printable = "".join(each if each.isprintable() else " " for each in text)
    for line in wrap(printable, 98, break_on_hyphens=False):
        table.add(tomlkit.comment(line))


def _explanation(parameter: Parameter) -> list[str]:
    """Say what a parameter is for, in the words of its class's docstring, and what it takes."""
    if parameter.is_settings:
        return ["Passed to the provider, such as {temperature = 0.2, max_tokens = 500}."]
    if parameter.is_model:
        return ["The model's name, or a list of names to fall back through."]
    kinds = describe(parameter.hint)
    if accepts(parameter.hint, None):
        kinds += ", or {none = true}"
    owner = parameter.owner
    name = parameter.path[-1]
    purpose = "Passed to the provider." if owner is None else _purpose(owner, name)
    return [purpose, f"Takes {kinds}."]


@lru_cache(maxsize=256)
def _purpose(owner: type, name: str) -> str:
    from docstring_parser import parse

    classes = owner.__mro__[:-1]
    texts = [text for cls in classes for text in (cls.__doc__, cls.__init__.__doc__) if text]  # type: ignore[misc]
    for text in texts:
        for each in parse(text).params:
            if each.arg_name == name and each.description:
                return each.description
    for text in texts:
        for sentence in re.split(r"(?<=\.)\s+", cleandoc(text)):
            if re.search(f"`{name}[`=]", sentence):
                return sentence
    return ""
