"""The `loopwright` command. Each subcommand is in `commands/`, and the rest is what they share.

Where to look:

    loading.py, parameters.py  find a flow, and change it as `--parameters` and `--set` ask
    options.py, workspace.py   the other options that several commands take
    message.py, outcome.py     read a run's message, and report how it ended
    rows.py, bar.py, space.py  run a dataset under a progress bar, and read a tuning's space
    following.py               print a stored run's events as they come
    listening.py               a server's address and token
    streams.py, exits.py       what goes to which stream, and exit codes and signals
"""

from __future__ import annotations

import signal
from functools import cache
from importlib import import_module
from typing import Any

import click

from ..core.values.errors import LoopwrightError
from ..core.values.redaction import redact
from .exits import CommandError, exit_code_for
from .parameters import add_parameter_options

__all__ = ["main"]

# Each command's module and function. Only the one that runs is imported.
_HOMES = {
    "abort": "steer.abort",
    "answer": "operate.answer",
    "batch": "batch.batch",
    "draw": "inspect.draw",
    "eval": "evaluate.evaluate",
    "fork": "run.fork",
    "parameters": "parameters.parameters",
    "prune": "operate.prune",
    "questions": "operate.questions",
    "resume": "run.resume",
    "run": "run.run",
    "runs": "operate.runs",
    "send": "steer.send",
    "serve": "serve.serve",
    "show": "inspect.show",
    "snapshots": "snapshots.snapshots",
    "tune": "tune.tune",
    "ui": "ui.ui",
    "worker": "worker.worker",
}


@cache
def _load(name: str) -> click.Command:
    module, function = _HOMES[name].split(".")
    command: click.Command = getattr(import_module(f".commands.{module}", __name__), function)
    add_parameter_options(command)
    return command


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_HOMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # For an unknown name, all of them: click suggests the nearest of those that it holds.
        for name in [cmd_name] if cmd_name in _HOMES else _HOMES:
            self.add_command(_load(name))
        return super().get_command(ctx, cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LoopwrightError as error:
            raise CommandError(str(error), exit_code_for(error)) from None
        except KeyboardInterrupt:  # before a run began; click would call it a failure
            ctx.exit(128 + signal.SIGINT)
        except click.UsageError as error:  # it may quote a misplaced URL
            if (text := error.format_message()) == redact(text):
                raise
            raise click.UsageError(redact(text), error.ctx) from None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="loopwright")
def main() -> None:
    """Run, resume, evaluate, tune and inspect agent flows.

    \b
    Exit codes:
      0    success
      1    failure
      2    misuse
      3    paused: it needs an answer
      4    incomplete: a limit or budget cut it short
      130  interrupted by Ctrl-C (143 by SIGTERM)
    """
