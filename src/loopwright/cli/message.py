"""Reads a run's message from an argument, a file or standard input."""

from __future__ import annotations

import io
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.agents.base import BaseAgent
from ..core.agents.structure import input_hint, outline
from ..core.journal.format.codec import adapter_for, complaints
from ..core.values.errors import ConfigError
from ..core.values.traits import Shape
from ..datasets.text import read_pieces
from .exits import CommandError


def read_text(argument: str | None, file: Path | None, encoding: str | None) -> str:
    if argument is not None and file is not None:
        raise CommandError("Give the message as an argument or with --file, not both.")
    if argument is not None and argument != "-":
        if argument.encode(errors="ignore").decode() != argument:
            raise CommandError("The message is not UTF-8. Give it with --file and --encoding.")
        return argument
    if file is not None and str(file) != "-":
        source = str(file)
        data = file.read_bytes()
    elif sys.stdin is None or (sys.stdin.isatty() and argument is None and file is None):
        raise CommandError("Give a message: as an argument, with --file, or on standard input.")
    else:
        source = "Standard input"
        data = sys.stdin.buffer.read()
        _return_to_terminal()
    text = "".join(read_pieces(io.BufferedReader(io.BytesIO(data)), source, encoding)).rstrip("\n")
    if not text.strip():
        raise CommandError(f'{source} is empty. For an empty message, pass "" as the argument.')
    return text


def _return_to_terminal() -> None:
    """Reopen the terminal as standard input, so that a piped run can still ask questions."""
    if sys.stderr.isatty():
        with suppress(OSError), open("/dev/tty", "rb") as terminal:
            os.dup2(terminal.fileno(), sys.stdin.fileno())


def as_message(text: str, flow: BaseAgent[Any, Any], *, is_json: bool) -> Any:
    """Return the text, or parse it as JSON if the flow takes another type."""
    first = outline(flow)
    while first.parts and first.shape not in (Shape.MAP, Shape.GRAPH, Shape.MODEL):
        first = outline(first.parts[0])
    named_inputs = first.shape is Shape.GRAPH and text.lstrip().startswith("{")
    may_be_text = not (is_json or named_inputs or first.shape is Shape.MAP)
    try:
        hint = input_hint(flow)
        if may_be_text and hint in (Any, str):  # which spares most runs the import of pydantic
            return text
        adapter = adapter_for(hint)
    except Exception:  # a type that pydantic does not know says nothing about the message
        adapter = adapter_for(Any)
    if may_be_text:
        with suppress(ValueError):
            return adapter.validate_json(json.dumps(text))
        if first.shape is Shape.GRAPH:
            return text  # the graph's own error names the inputs that are missing
    try:
        json.loads(text)
    except ValueError as error:
        raise CommandError(
            f"{flow.name!r} needs its message as JSON, and this is not: {error}."
        ) from None
    try:
        return adapter.validate_json(text)
    except ValueError as error:
        raise CommandError(
            f"The message does not fit {flow.name!r}: {complaints(error)}."
        ) from None


def cell_as_message(flow: BaseAgent[Any, Any], value: Any) -> Any:
    """Return a dataset's cell, or its whole row, as the type that the flow takes."""
    is_json = not isinstance(value, str)
    try:
        return as_message(json.dumps(value) if is_json else value, flow, is_json=is_json)
    except CommandError as error:
        raise ConfigError(error.message) from None
