"""HTML in which text cannot become markup."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from html import escape

from ..formatting import escape_controls


class Html(str):
    """Finished markup. Any other string is escaped when it goes into a tag."""

    __slots__ = ()

    def __html__(self) -> str:  # so that a template does not escape it again
        return self


Content = str | Iterable["Content"] | None


def tag(name: str, /, *content: Content, **attributes: object) -> Html:
    """Make an element. `"p.note.wide"` has two classes, and `text_anchor` is `text-anchor`."""
    name, *classes = name.split(".")
    named = {"class": " ".join(filter(None, classes)) or None, **attributes}
    shown = "".join(
        f' {key.replace("_", "-")}="{escape(str(value))}"'
        for key, value in named.items()
        if value is not None and value is not False
    )
    return Html(f"<{name}{shown}>{_joined(content)}</{name}>")


def figure_list(figures: Mapping[str, str]) -> Html:
    """Return the named figures that head a report."""
    return tag("dl", (tag("div", tag("dt", k), tag("dd", v)) for k, v in figures.items()))


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return (
            content if isinstance(content, Html) else escape(escape_controls(content), quote=False)
        )
    return "".join(map(_joined, content or ()))
