"""The one place that puts the layers in order."""

from __future__ import annotations

from functools import partial

from ..journal import JOURNAL
from ..kernel.call import Call, run_agent
from ..kernel.scope import Handler, Layer
from ..layers import events
from ..layers.abort import controller_of
from ..layers.budget import budgeting
from ..layers.events.channels import CHANNELS, backpressure
from ..layers.inbox import INBOX, Inbox
from ..layers.memory.session import remembering
from ..workspace import FILES, files_of


def compose_layers(call: Call) -> None:
    """Compose the layers of a call that has options, and those that its descendants inherit.

    Only options add layers, so a step costs no more than the layers that are in use.
    """
    controller = controller_of(call)
    watched = CHANNELS.of(call)
    memory = call.options.get("memory")
    budget = call.options.get("budget")
    inbox = INBOX.of(call)
    is_run = inbox is not None and inbox.depth == call.depth  # started, streamed or stored
    opens_memory = memory is not None or call.parent is None or bool(call.nonce)
    # From the outside in: each layer, if it is in use, and whether descendants inherit it.
    layers: list[tuple[Layer | None, bool]] = [
        # Outermost, so that an abort cuts through every wait below.
        (controller.guarding if controller and is_run else None, False),
        # Before events, so that an event can say whether its call is replayed.
        *_journal_layers(call, inbox if is_run else None),
        (events.announcing if watched else None, True),
        # Inside events, so that the last one tells of the files, and outside all that may wait.
        *_file_layers(call),
        # Round the budget, so that the turns of a call that ran out of time can be dropped.
        (partial(remembering, memory) if opens_memory else None, False),
        (partial(budgeting, budget) if budget else None, False),
        # Inside the memory and the files, which a replay of its seal must put right.
        (_sealing() if call.nonce and JOURNAL.of(call) else None, False),
        # Inside the budget, so that a stalled reader cannot outlast its seconds.
        (backpressure if watched else None, True),
        # Last, so that no work starts after a stop that came during any of the above.
        (controller.halting if controller else None, True),
    ]
    call.handler = _composed([layer for layer, _ in layers if layer])
    inherited = _composed([layer for layer, is_inherited in layers if layer and is_inherited])
    call.scope = call.scope.handled_by(inherited)


def _journal_layers(call: Call, inbox: Inbox | None) -> list[tuple[Layer | None, bool]]:
    if (journal := JOURNAL.of(call)) is None:
        return []
    from ..journal.inbox import receiving
    from ..journal.recorder import recording

    return [
        (partial(recording, journal), True),
        (partial(receiving, journal, inbox) if inbox else None, False),
    ]


def _sealing() -> Layer:
    from ..journal.seals import sealing

    return partial(sealing, files_of)


def _file_layers(call: Call) -> list[tuple[Layer | None, bool]]:
    workspace = call.options.get("workspace")
    if workspace is None and FILES.of(call) is None:
        return []
    from ..workspace.session import working_in
    from ..workspace.steps import tracking

    return [(partial(working_in, workspace) if workspace else None, False), (tracking, True)]


def _composed(layers: list[Layer]) -> Handler | None:
    handler: Handler = run_agent
    for layer in reversed(layers):
        handler = layer(handler)
    return handler if layers else None
