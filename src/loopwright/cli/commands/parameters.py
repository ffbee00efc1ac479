"""`loopwright parameters`."""

from __future__ import annotations

import click

from ..loading import load_flow
from ..streams import redirect_user_output


@click.command()
@click.argument("target", metavar="FLOW")
def parameters(target: str) -> None:
    """Print a flow's prompts, models and settings as a TOML file.

    Save it, edit it, and give it to any command with --parameters.
    """
    from ...core.agents.parameters.files import as_toml

    with redirect_user_output():
        flow = load_flow(target)
    click.echo(as_toml(flow).encode(), nl=False)  # TOML is UTF-8, whatever the terminal has
