"""Views of a flow and of its runs, for people and for their tools."""

from ..core.journal.stored import read_result
from .diagram import draw
from .progress import Progress
from .prompt import ask_terminal
from .reports.page import report
from .templates import report_templates
from .tracing import Tracing

__all__ = [
    "Progress",
    "Tracing",
    "ask_terminal",
    "draw",
    "read_result",
    "report",
    "report_templates",
]
