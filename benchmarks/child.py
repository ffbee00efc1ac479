"""A Python process of ours that answers each line of input with a line of JSON."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parent.parent
PATIENCE = 300  # seconds for one answer
NO_TELEMETRY = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "BURR_TELEMETRY_ENABLED": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS": "false",
}


class ChildFailed(Exception):
    """The process ended without answering. The text is the end of what it printed."""


class Child:
    def __init__(
        self, *arguments: str, scratch: str | None = None, source: Path | None = None
    ) -> None:
        env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # or imports would be timed with compilation
        env |= NO_TELEMETRY | ({"TMPDIR": scratch} if scratch else {})
        env |= {"PYTHONPATH": str(source)} if source else {}  # ahead of what is installed
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed on exit
        self._process = subprocess.Popen(
            [sys.executable, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=ROOT,
            env=env,
        )

    def ask(self) -> Any:
        watchdog = threading.Timer(PATIENCE, self._process.kill)
        watchdog.start()
        try:
            with suppress(BrokenPipeError):
                os.write(self._process.stdin.fileno(), b"\n")
            if line := self._process.stdout.readline():
                return json.loads(line)
        finally:
            watchdog.cancel()
            watchdog.join()
        code = self._process.wait()
        self._log.seek(0)
        raise ChildFailed(f"{self._log.read().decode(errors='replace')[-2000:]}(exit code {code})")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._log, self._process:
            self._process.kill()


def ask_once(*arguments: str, scratch: str | None = None, source: Path | None = None) -> Any:
    with Child(*arguments, scratch=scratch, source=source) as child:
        return child.ask()
