"""Live progress, as an `on_event` listener."""

from __future__ import annotations

import os
import sys
from threading import Lock
from typing import TYPE_CHECKING, TextIO

from ..core.agents.options import HUMAN
from ..core.kernel.call import CURRENT
from ..core.values.cached import cached_property
from ..core.values.events import CallFinished, Event, QuestionAsked
from .log_view import LogView, last_line
from .status import ending
from .tracker import CallTracker, TrackedCall

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.live import Live


class Progress:
    """Shows a run as it goes: `await flow.call(message, on_event=Progress())`.

    A terminal gets a live tree, and anything else gets plain lines. Both end with a line that
    says why the run stopped, also after a cancellation. `file` is standard error by default.
    One `Progress` can show any number of runs at once.
    """

    def __init__(self, file: TextIO | None = None) -> None:
        self._file = file or sys.stderr
        terminal = self._file.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
        terminal &= "utf" in (self._file.encoding or "utf-8").lower()  # the tree needs Unicode
        self.wants_text = terminal
        self._log = None if terminal else LogView()
        self._tracker = CallTracker()
        self._live: Live | None = None
        self._prompts: set[int] = set()  # the calls that a person is answering
        self._ended: list[TrackedCall] = []
        # Two locks, because stopping the display waits for its thread, which reads the tracker.
        self._event_lock = Lock()
        self._tracker_lock = Lock()

    def __call__(self, event: Event) -> None:
        with self._event_lock:
            with self._tracker_lock:
                call = self._tracker.apply(event)
            if call is None:
                return
            if self._log is None:
                self._show(event, call)
                return
            for line in self._log.lines_for(event, call):
                self._print(line)
            if call.end is not None and call.parent is None:
                self._print(last_line(call.end))

    def _print(self, line: str) -> None:
        encoding = self._file.encoding or "utf-8"
        print(line.encode(encoding, "replace").decode(encoding), file=self._file, flush=True)

    def _show(self, event: Event, call: TrackedCall) -> None:
        if isinstance(event, CallFinished):
            self._prompts.discard(event.call_id)
            if call.parent is None:
                self._ended.append(call)
            if not self._tracker.roots:
                self._prompts.clear()
        elif isinstance(event, QuestionAsked):
            asker = CURRENT.get()
            if asker is None or HUMAN.of(asker) is not None:  # a prompt needs the terminal
                self._prompts.add(event.call_id)
        wanted = bool(self._tracker.roots) and not self._prompts
        if self._live is not None and not wanted:
            live = self._live
            self._live = None
            live.stop()
        while self._ended and not self._prompts:
            self._finish(self._ended.pop(0))
        if self._live is None and wanted:
            self._start()

    @cached_property
    def _console(self) -> Console:
        from rich.console import Console

        return Console(file=self._file, force_terminal=True, markup=False, highlight=False)

    def _start(self) -> None:
        from rich.live import Live

        self._live = Live(
            console=self._console,
            get_renderable=self._frame,
            refresh_per_second=10,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),  # what goes to a pipe must stay there
            redirect_stderr=sys.stderr.isatty(),
        )
        self._live.start()

    def _frame(self) -> RenderableType:
        from .tree_view import render_tree

        width, height = self._console.size
        with self._tracker_lock:
            return render_tree(self._tracker.roots.values(), width, max(height - 2, 1))

    def _finish(self, root: TrackedCall) -> None:
        from .tree_view import MARKS, render_tree

        assert root.end is not None
        if root.recent or root.cycles or root.finished:
            self._console.print(render_tree([root], self._console.width, 40))
        _, colour = MARKS[ending(root.end.result, root.end.error).status]
        self._console.print(last_line(root.end), style=colour, emoji=False, soft_wrap=True)
