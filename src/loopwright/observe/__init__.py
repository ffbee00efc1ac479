"""Views of a flow and of its runs, for people and for their tools.

Where to look:

    status.py, formatting.py  how a call ended, and values as safe text, for every view
    progress.py               live progress: `tracker.py` follows the calls, and `tree_view.py` or
                              `log_view.py` shows them
    prompt.py                 a question at the terminal
    diagram.py, notebook.py   a flow as Mermaid, and flows and results in a notebook
    reports/, templates/      what the page of a run shows, and the templates of every page
    tracing.py                OpenTelemetry spans; `span_contents.py` has their messages
"""

from typing import TYPE_CHECKING

from ..core.values.lazy import lazy_exports

if TYPE_CHECKING:
    from ..core.journal.stored import read_result
    from .diagram import draw
    from .progress import Progress
    from .prompt import ask_terminal
    from .reports.page import report
    from .templates import report_templates
    from .tracing import Tracing
else:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        **{".core.journal.stored": "read_result", "reports.page": "report"},
        diagram="draw",
        progress="Progress",
        prompt="ask_terminal",
        templates="report_templates",
        tracing="Tracing",
    )

__all__ = [
    "Progress",
    "Tracing",
    "ask_terminal",
    "draw",
    "read_result",
    "report",
    "report_templates",
]
