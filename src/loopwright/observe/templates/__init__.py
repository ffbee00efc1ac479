"""The Jinja templates of every page, and the one environment that renders them.

`base.html` is the layout, `style.css` the stylesheet, and `macros.html` has the pieces that pages
share. Every value is escaped, and its control codes are spelled out. A template has no script, no
event handler and no `style` attribute, so that a page with a strict content security policy can
embed its macros. Only `notebook.html` has styles in line, since a notebook loads no stylesheet.
"""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from ...core.values.text import describe_task, shorten
from ..formatting import (
    diff_lines,
    displaced_lines,
    escape_controls,
    format_cost,
    format_count,
    format_duration,
    format_score,
    format_usage,
    one_line,
    pretty_text,
)

if TYPE_CHECKING:
    from jinja2 import BaseLoader, Environment


def render(template: str, /, **values: Any) -> str:
    """Return the text of a template in this folder."""
    return _shared().get_template(template).render(values)


@cache
def stylesheet() -> str:
    sheets = (files(__name__).joinpath(name) for name in ("style.css", "run.css"))
    return "".join(sheet.read_text(encoding="utf-8") for sheet in sheets)


@cache
def _shared() -> Environment:
    return report_templates()


def report_templates(loader: BaseLoader | None = None) -> Environment:
    """Return a Jinja environment for pages of your own that show runs as `report` does.

    It has the `loader`'s templates beside ours, and escapes every value. In a template,
    `{% from "run_macros.html" import run %}{{ run(result) }}` draws a `Result`, and `stylesheet()`
    gives the CSS.
    """
    from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

    from ..reports.diff import diff
    from ..reports.run import RunView

    ours = PackageLoader(__name__, ".")
    jinja = Environment(
        loader=ChoiceLoader([loader, ours]) if loader else ours,
        autoescape=True,
        finalize=_printable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    jinja.globals |= {"stylesheet": stylesheet, "diff_pieces": diff, "run_view": RunView}
    jinja.filters |= {
        "cost": format_cost,
        "counted": format_count,
        "diff_lines": diff_lines,
        "displaced": displaced_lines,
        "duration": format_duration,
        "number": "{:,}".format,
        "one_line": one_line,
        "pretty": _pretty,
        "score": format_score,
        "task": describe_task,
        "usage": format_usage,
    }
    return jinja


def _printable(value: Any) -> Any:
    return value if hasattr(value, "__html__") else escape_controls(str(value))


def _pretty(value: Any, limit: int | None = 2000) -> str:
    text = pretty_text(value)
    return text if limit is None else shorten(text, limit)
