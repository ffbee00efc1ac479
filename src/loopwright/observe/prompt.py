"""A person's answers, typed at the terminal."""

from __future__ import annotations

import json
import os
import select
import sys
from contextlib import suppress
from enum import Enum
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import anyio

from ..core.journal.answers import validated
from ..core.journal.format.codec import adapter_for
from ..core.runtime.semaphore import Semaphore
from ..core.runtime.threads import in_thread
from ..core.values.approval import Approval
from ..core.values.errors import AnswerError
from ..core.values.messages import ToolCall
from ..core.values.question import Question
from ..core.values.text import to_plain, to_text
from .formatting import escape_controls, one_line, pretty_text

if TYPE_CHECKING:
    from rich.console import Console

_YES_NO = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
_terminal = Semaphore(1)


async def ask_terminal(question: Question) -> Any:
    """Ask at the terminal: `await flow.call(message, human=ask_terminal)`.

    Questions are put one at a time on standard error, and again until the answer has the right
    type. A cancellation withdraws the question. Raises `AnswerError` when input has ended.
    """
    from rich.console import Console

    await _terminal.acquire()
    try:
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        descriptor = _descriptor()
        _drop_typeahead(descriptor)  # keys pressed before the question showed are no answer to it
        show_question(console, question)
        while True:
            console.print(f"  {answer_hint(question.returns)} > ", style="bold", end="")
            try:
                line = await _read_line(descriptor)
            except EOFError:
                console.print()
                raise AnswerError(
                    f"Input ended before {question.text!r} was answered. Run it at a terminal, "
                    "or with a store and no human=, so that it can pause."
                ) from None
            except BaseException:
                _drop_typeahead(descriptor)
                console.print("(withdrawn)", style="dim")
                raise
            try:
                return parse_answer(line, question.returns)
            except AnswerError as error:
                console.print(f"  {error}", style="red")
    finally:
        _terminal.release()


def show_question(console: Console, question: Question) -> None:
    """Print a question and all its data, each line behind a bar so that none can fake a prompt."""
    from rich.text import Text

    def block(mark: str, text: str, style: str = "") -> None:
        room = max(console.width - len(mark) - 1, 10)
        for line in Text(_visible(text), style).wrap(console, room, overflow="fold"):
            console.print(Text.assemble((mark, "yellow"), line), soft_wrap=True)
            mark = mark.replace("?", "│")

    console.print()
    text = question.text
    data = question.data
    if isinstance(data, ToolCall):  # its arguments follow, better laid out
        text = text.replace(f" with {to_text(data.args)}?", "?")
    block("? ", text, "bold")
    block("│ ", f"asked by {one_line(question.path)}", "dim")
    if isinstance(data, ToolCall):
        block("│ ", f"tool: {one_line(data.name)}", "cyan")
        for name, value in data.args.items():
            if isinstance(value, str) and "\n" in value.strip():
                block("│   ", f"{json.dumps(name, ensure_ascii=False)[1:-1]}:")
                block("│   │ ", value)
            else:
                pair = json.dumps({name: to_plain(value)}, ensure_ascii=False)
                block("│   ", pair[2:-1].replace('": ', ": ", 1))
    elif data is not None:
        block("│ ", pretty_text(data))


def answer_hint(returns: Any) -> str:
    """Return a few words on what to type for an answer of this type."""
    if returns == Approval:
        return 'yes / no / {"args": {"name": value}} / {"reason": "why not"}'
    if choices := _choices(returns):
        return escape_controls(" / ".join(map(str, choices)))
    usual = {bool: "yes / no", str: "answer", Any: "answer", int: "whole number", float: "number"}
    for kind, words in usual.items():
        if returns is kind:
            return words
    with suppress(Exception):  # a type with no schema is still worth asking for
        if fields := adapter_for(returns).json_schema().get("properties"):
            return f"JSON with {', '.join(fields)}"
    return "JSON or text"


def parse_answer(text: str, returns: Any) -> Any:
    """Return the value of type `returns` that a typed text means, or raise `AnswerError`."""
    word = text.strip().casefold()
    readings: list[Any] = [each for each in _choices(returns) if str(each).casefold() == word]
    readings.insert(0, text)
    with suppress(ValueError, RecursionError):
        readings.insert(0 if returns is Any else 1, json.loads(text, parse_constant=int))  # no NaN
    if word in _YES_NO:
        readings.append(_YES_NO[word])
    for reading in readings:
        with suppress(AnswerError):
            return validated("", reading, returns)
    raise AnswerError(f"{one_line(text, 60)!r} does not fit. Expected: {answer_hint(returns)}.")


def _choices(returns: Any) -> list[Any]:
    if isinstance(returns, type) and issubclass(returns, Enum):
        return [member.value for member in returns]
    return list(map(to_plain, get_args(returns))) if get_origin(returns) is Literal else []


def _visible(text: str) -> str:
    """Escape every unprintable character: an approver must see zero-width ones too."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def _descriptor() -> int | None:
    """Return standard input's descriptor, if it can be polled and no notebook has taken over."""
    if os.name == "posix" and isinstance(input, BuiltinFunctionType):
        with suppress(AttributeError, OSError, ValueError):
            return sys.stdin.fileno()
    return None


def _drop_typeahead(descriptor: int | None) -> None:
    if descriptor is not None and os.isatty(descriptor):
        import termios

        with suppress(termios.error):
            termios.tcflush(descriptor, termios.TCIFLUSH)


async def _read_line(descriptor: int | None) -> str:
    if descriptor is None:
        return await in_thread(input)
    # Polled, because a thread left in input() would swallow the next line that is typed; and
    # by the byte, so that later lines stay where they are.
    line = bytearray()
    while not line.endswith(b"\n"):
        if not select.select([descriptor], [], [], 0)[0]:
            await anyio.sleep(0.03)
        elif byte := os.read(descriptor, 1):
            line += byte
        elif line and not os.isatty(descriptor):
            break
        else:
            raise EOFError
    return line.decode(sys.stdin.encoding or "utf-8", "replace").rstrip("\r\n")
