"""`loopwright show` and `draw`, which describe one run or one flow."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from textwrap import indent
from typing import Any

import click

from ... import observe
from ...core.values.changes import some_of
from ...core.values.errors import OutcomeUnknown, Paused
from ...core.values.messages import message_to_json
from ...core.values.request import SentRequest
from ...core.values.result import Result
from ...core.values.text import to_plain, to_text
from ...observe.formatting import (
    displaced_lines,
    escape_controls,
    format_duration,
    format_error,
    format_local_time,
    format_usage,
    one_line,
    pretty_text,
)
from ...observe.status import ending
from ..exits import CommandError, echo_stderr
from ..following import print_events
from ..loading import load_flow
from ..options import html_option, json_option, store_option, stored_run, use_store
from ..outcome import as_json, explain_error, resume_command, write_report
from ..streams import print_json, print_result, redirect_user_output

_CHILDREN, _LINES = 12, 60  # of the tree that `show` prints


@click.command()
@click.argument("run_id")
@store_option()
@click.option("--requests", is_flag=True, help="Print what its models were sent.")
@click.option("--follow", is_flag=True, help="Print its events until it ends or asks.")
@json_option
@html_option
def show(
    run_id: str, store: str, requests: bool, follow: bool, json_: bool, html: Path | None
) -> None:
    """Describe a stored run, or write its report."""
    if follow:
        if json_ and (requests or html):
            raise CommandError("--follow --json prints only events. Leave out the other options.")
        use_store(store, partial(print_events, run_id=run_id, as_json=json_))
        if json_:
            return
        print_result("")
    stored = stored_run(store, run_id)
    info = stored.info
    result = stored.result
    if json_:
        more = {"requests": list(map(_request_to_json, stored.requests))} if requests else {}
        print_json(as_json(result, info.status) | {"message": stored.message} | more)
    elif requests and not stored.requests:
        echo_stderr("It has no requests to show. Those beneath a guard are not kept.")
    elif requests:
        print_result(escape_controls("\n\n".join(map(_request_as_text, stored.requests))))
    elif html is None:
        status, reason = ending(result)
        if status == "unfinished":
            reason = "a process has it, or died while it did" if info.status == "running" else ""
        if stored.setback is not None and info.due is not None:
            reason = (
                f"put off until {format_local_time(info.due)} by {format_error(stored.setback)}"
            )
        facts = {
            "run": info.run_id,
            "flow": info.flow,
            "status": info.status + (f": {reason}" if reason else ""),
            "started": format_local_time(info.created),
            "updated": format_local_time(info.updated),
            "spent": str(result.usage),
            "message": stored.message,
        }
        if result.changes is not None:
            facts["changed"] = some_of(result.changes.files) or "no file"
        lines = [f"{name:9}{one_line(value, 500)}" for name, value in facts.items()]
        lines += map(escape_controls, displaced_lines(result.changes))
        tree = list(islice(_tree(result, 0), _LINES + 1))
        lines += ["", *tree[:_LINES], *(["... (--html has the rest)"] if tree[_LINES:] else [])]
        if result.output is not None:
            lines += ["", escape_controls(pretty_text(result.output))]
        print_result("\n".join(lines))
        if isinstance(result.error, Paused | OutcomeUnknown):
            explain_error(result.error, resume_command("FLOW", run_id, store))
    if html is not None:
        write_report(result, html)


@click.command()
@click.argument("target", metavar="FLOW")
@click.option("--vertical", is_flag=True, help="Draw it from top to bottom.")
def draw(target: str, vertical: bool) -> None:
    """Print a flow or graph as a Mermaid diagram."""
    with redirect_user_output():
        flow = load_flow(target)
    print_result(observe.draw(flow, vertical=vertical))


def _request_to_json(sent: SentRequest) -> Any:
    return to_plain(sent._asdict() | {"messages": list(map(message_to_json, sent.messages))})


def _request_as_text(sent: SentRequest) -> str:
    """Lay a request out with what was said indented, so that no text can pass for a heading."""
    lines = [one_line(f"{sent.path}, to {sent.model}", 500)]
    facts = {
        "settings": to_text(sent.settings) if sent.settings else "",
        "tools": "\n".join(f"{tool.name}: {tool.description}" for tool in sent.tools),
        "output": to_text(sent.output_schema) if sent.output_schema else "",
        "system": sent.system or "",
    }
    parts = [(name, text) for name, text in facts.items() if text]
    for message in sent.messages:
        said = [message.text, *map(repr, message.images), *map(repr, message.files)]
        said += [f"calls {call.name} with {to_text(call.args)}" for call in message.tool_calls]
        parts.append((message.role, "\n".join(filter(None, said))))
    for name, text in parts:
        lines += [f"  {name}:", indent(text, "    ")]
    return "\n".join(lines)


def _tree(call: Result[Any], depth: int) -> Iterator[str]:
    status = ending(call).status
    notes = [
        "" if status == "finished" else status,
        format_duration(call.time_taken),
        format_usage(call.usage),
    ]
    name = one_line(f"{call.label} {call.name}")
    yield f"{'  ' * depth}{name} ({', '.join(filter(None, notes))})"
    if earlier := call.steps[:-_CHILDREN]:
        yield f"{'  ' * (depth + 1)}... {len(earlier):,} earlier"
    for step in call.steps[-_CHILDREN:]:
        yield from _tree(step, depth + 1)
