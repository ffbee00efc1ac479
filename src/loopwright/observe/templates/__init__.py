"""The Jinja templates of every page, and the one environment that renders them.

`base.html` is the layout, `style.css` the stylesheet, and `macros.html` has the pieces that pages
share. Every value is escaped, and its control codes are spelled out. A template has no script, no
event handler and no `style` attribute, so that a page with a strict content security policy can
embed its macros.
"""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from ...core.values.text import shorten
from ..formatting import escape_controls, format_cost, format_count, one_line, pretty_text

if TYPE_CHECKING:
    from jinja2 import Environment


def render(template: str, /, **values: Any) -> str:
    """Return the text of a template in this folder."""
    return environment().get_template(template).render(values)


@cache
def stylesheet() -> str:
    return files(__name__).joinpath("style.css").read_text(encoding="utf-8")


@cache
def environment() -> Environment:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from ..reports.diff import diff

    jinja = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        finalize=_printable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    jinja.globals |= {"stylesheet": stylesheet, "diff_pieces": diff}
    jinja.filters |= {
        "cost": format_cost,
        "counted": format_count,
        "one_line": one_line,
        "pretty": _pretty,
    }
    return jinja


def _printable(value: Any) -> Any:
    return value if hasattr(value, "__html__") else escape_controls(str(value))


def _pretty(value: Any, limit: int = 2000) -> str:
    return shorten(pretty_text(value), limit)
