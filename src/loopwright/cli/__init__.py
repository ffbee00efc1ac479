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
import threading
from functools import cache
from importlib import import_module
from typing import Any

import click

from ..core.values.errors import LoopwrightError
from ..core.values.redaction import redact
from .exits import CommandError, exit_code_for, exit_process
from .parameters import add_parameter_options

__all__ = ["main"]

# Each command's module and function, and its line in the list. Only the one that runs is imported.
_COMMANDS = {
    "abort": ("steer.abort", "End a stored run for good, even one that is at work."),
    "answer": ("operate.answer", "Answer a question."),
    "batch": ("batch.batch", "Run a flow on each row of a CSV, TSV, Excel or JSON file."),
    "draw": ("inspect.draw", "Print a flow or graph as a Mermaid diagram."),
    "erase": ("operate.erase", "Remove the runs with these tags, and their conversations."),
    "eval": ("evaluate.evaluate", "Score flows on the same rows, and compare them."),
    "fork": ("run.fork", "Go on from a point of a stored run, as a new run."),
    "parameters": ("parameters.parameters", "Print a flow's prompts, models and settings as TOML."),
    "prune": ("operate.prune", "Remove old runs, conversations and cycles for good."),
    "questions": ("operate.questions", "List the questions that runs wait on, oldest first."),
    "resume": ("run.resume", "Continue a stored run from where it stopped."),
    "run": ("run.run", "Run a flow on a message, and print its output."),
    "runs": ("operate.runs", "List the runs in a store, newest first."),
    "send": ("steer.send", "Send a message to a stored run that is at work or paused."),
    "serve": ("serve.serve", "Serve a flow over AG-UI or MCP."),
    "show": ("inspect.show", "Describe a stored run, or write its report."),
    "snapshots": ("snapshots.snapshots", "List a workspace's saved versions, or bring one back."),
    "tune": ("tune.tune", "Search for a better or a cheaper flow, and test the winner."),
    "ui": ("ui.ui", "Watch, inspect, approve and fork stored runs in a browser."),
    "worker": ("worker.worker", "Keep the stored runs of these flows going."),
}


@cache
def _load(name: str) -> click.Command:
    module, function = _COMMANDS[name][0].split(".")
    command: click.Command = getattr(import_module(f".commands.{module}", __name__), function)
    add_parameter_options(command)
    return command


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # For an unknown name, all of them: click suggests the nearest of those that it holds.
        for name in [cmd_name] if cmd_name in _COMMANDS else _COMMANDS:
            self.add_command(_load(name))
        return super().get_command(ctx, cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        threads = set(threading.enumerate())
        try:
            return super().invoke(ctx)
        except LoopwrightError as error:
            raise CommandError(str(error), exit_code_for(error)) from None
        except KeyboardInterrupt:  # before or after a run; click would call it a failure
            exit_process(128 + signal.SIGINT, threads, [signal.SIGINT] * 2)  # wait for nothing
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
