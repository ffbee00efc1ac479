"""`--parameters` and `--set`, which every command that loads a flow takes."""

from __future__ import annotations

from typing import Any

import click

from ..core.agents.base import BaseAgent
from ..core.agents.given_parameters import mark_as_given

_GIVEN = "loopwright.parameters"  # in the context's `meta`: by option, the values


def add_parameter_options(command: click.Command) -> None:
    """Give the two options to a command, if it has a FLOW argument."""
    shared: dict[str, Any] = {"multiple": True, "expose_value": False, "callback": _keep}
    if any((each.metavar or "").startswith("FLOW") for each in command.params):
        command.params += [
            click.Option(
                ["--parameters"],
                metavar="FILE",
                help="Change the flow as this TOML file says. `parameters` writes one.",
                **shared,
            ),
            click.Option(
                ["--set"],
                metavar="KEY=VALUE",
                help="Change one parameter, after any file. Repeat it for more.",
                **shared,
            ),
        ]


def with_given_parameters(flows: list[BaseAgent[Any, Any]]) -> list[BaseAgent[Any, Any]]:
    """Return the flows as the command's options change them. A key changes each that has it."""
    files, options = _given("parameters"), _given("set")
    if not (files or options):
        return flows
    from ..core.agents.parameters.copying import with_changes
    from ..core.agents.parameters.files import changes_in_file, changes_in_option
    from ..core.agents.parameters.keys import Parameters

    changed = []
    everyone = [Parameters(flow) for flow in flows]
    for own in everyone:
        changes = [each for file in files for each in changes_in_file(own, file, everyone)]
        changes += [each for option in options for each in changes_in_option(own, option, everyone)]
        flow = with_changes(own.flow, changes)
        keys = {each.parameter.key for each in changes}
        now = flow.parameters()
        # A table of settings is listed by its entries.
        given = [key for key in now if key in keys or key.rpartition(".")[0] in keys]
        mark_as_given(flow, {key: now[key] for key in given})
        changed.append(flow)
    return changed


def parameter_arguments() -> list[str]:
    """Return the two options as they were given, for a command that goes on with this one's run."""
    names = ("parameters", "set")
    return [word for name in names for value in _given(name) for word in (f"--{name}", value)]


def _keep(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> None:
    context.meta.setdefault(_GIVEN, {})[option.name] = values


def _given(name: str) -> tuple[str, ...]:
    context = click.get_current_context(silent=True)
    return tuple(context.meta.get(_GIVEN, {}).get(name, ())) if context else ()
