"""The `loopwright` command."""

from __future__ import annotations

import signal
from typing import Any

import click

from ..core.values.errors import LoopwrightError
from ..core.values.redaction import redact
from .commands.batch import batch
from .commands.evaluate import evaluate
from .commands.inspect import draw, show
from .commands.operate import answer, prune, questions, runs
from .commands.parameters import parameters
from .commands.run import fork, resume, run
from .commands.serve import serve
from .commands.snapshots import snapshots
from .commands.steer import abort, send
from .commands.tune import tune
from .commands.ui import ui
from .commands.worker import worker
from .exits import CommandError, exit_code_for
from .parameters import add_parameter_options

__all__ = ["main"]


class _Commands(click.Group):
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
    commands=[
        run,
        resume,
        fork,
        send,
        abort,
        batch,
        evaluate,
        tune,
        runs,
        questions,
        answer,
        prune,
        show,
        draw,
        parameters,
        snapshots,
        serve,
        ui,
        worker,
    ],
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


add_parameter_options(main)
