"""One call of a model agent: its conversation, its answer and how far it has come."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..core.kernel.call import CURRENT, Call
from ..core.layers.inbox import claim_inbox
from ..core.layers.memory.conversation import Conversation
from ..core.values.errors import LoopwrightError
from ..core.values.messages import NO_RESULT_YET, NOT_RUN, Message, ToolCall
from ..core.values.span import Place
from ..core.values.stops import (
    Stopped,
    StoppedByFinish,
    StoppedByLimit,
    StoppedByPermission,
    StoppedByUntil,
)
from .client import client_tools
from .config import Config
from .content import as_message
from .patterns import PatternCheck
from .permissions import Permission
from .repeats import Failures
from .toolbox import Toolbox
from .transcript import MessagesSoFar, Transcript

Ending = StoppedByFinish | StoppedByPermission


@dataclass(slots=True, eq=False, repr=False)
class Changes:
    """What one tool call asks of the state. Simultaneous calls take effect in the model's order."""

    added: list[Message] = field(default_factory=list)
    ending: Ending | None = None


class Host(ABC):
    """What a flow shares with model agents that speak in its conversation, and not in their own."""

    permissions: tuple[Permission, ...]  # which bind all of them

    @abstractmethod
    def hosts(self, call: Call) -> bool:
        """Say whether this child of the flow is one of them. A hook may call an agent too."""

    @abstractmethod
    async def begin(self, call: Call, message: Any) -> Dialogue:
        """Open the conversation for such a call."""


class Dialogue:
    """The owner of all that changes in a call. Users see it through `State`.

    Whatever is done to it, the conversation stays valid: each tool call is followed at once by
    its result, and a message that arrives in between is held until no result is owed.
    """

    pattern_checks: tuple[PatternCheck, ...] = ()  # beside the agent's own

    def __init__(self, call: Call, conversation: Conversation | None, task: Message) -> None:
        self.task = task
        self.conversation = conversation
        self.transcript = Transcript.continuing(conversation)
        self.transcript.messages.append(task)
        self.unseen_tokens = 0  # what the provider counted beyond our guess at the messages
        self.pending: tuple[ToolCall, ...] = ()
        self.asker: Config | None = None  # whose model made the latest reply
        self.used_tools = False
        self.failures = Failures()
        self.needs_answer = False  # whether only an answer ends the loop that is running
        self.prompts: dict[Config, str | None] = {}
        self.toolboxes: dict[Config, Toolbox] = {}
        self.turn = 0
        self.answer: Any = None
        self.stopped: Stopped | None = None
        self.ending: Ending | None = None  # a stop that ends every loop of this call
        self.inbox = claim_inbox(call)
        self._call: Call | None = call
        self._final: MessagesSoFar | None = None
        self._busy = ""  # the block that is at work
        self._held: list[Message] = []
        self._added: list[Message] = []  # by the application, since the loop's latest move
        self._answered = False
        self._truncated = 0  # the tokens after which the answer was cut off
        self._answer_is_given = False  # by `finish`, so that no reply replaces it
        self._turns = 0  # of all its loops together
        self._places = 0

    @property
    def call(self) -> Call:
        if self._call is None:
            raise LoopwrightError(
                "This State belongs to a call that has ended. To go on with its conversation, "
                "give both calls the same memory=Memory()."
            )
        return self._call

    @property
    def messages(self) -> Sequence[Message]:
        return self._final or MessagesSoFar(self.transcript)

    @property
    def completed(self) -> bool:
        cut_short = isinstance(self.stopped, StoppedByLimit | StoppedByPermission)
        return self._answered and not (cut_short or self._truncated)

    @property
    def is_cut_off(self) -> bool:
        return bool(self._truncated)

    def stop(self, reason: Stopped) -> None:
        """End a loop. The answer that met its condition may be one that the token limit ended."""
        is_cut_off = self._truncated and isinstance(reason, StoppedByUntil)
        self.stopped = StoppedByLimit(self._truncated) if is_cut_off else reason

    def toolbox(self, config: Config) -> Toolbox:
        if config not in self.toolboxes:
            self.toolboxes[config] = Toolbox(
                config.name, config.tools, config.servers, client_tools(self.call)
            )
        return self.toolboxes[config]

    def begin_turn(self, number: int, *, nested: bool) -> None:
        # The first turn of a nested loop is still the outer loop's turn, in paths.
        self._turns += number > 1 or not nested
        self.turn = number
        self.stopped = None

    def next_place(self) -> Place:
        self._places += 1
        return ("turn", max(self._turns, 1), self._places - 1)

    @contextmanager
    def block(self, name: str) -> Iterator[None]:
        """Refuse two blocks at once, which would run a tool twice or part it from its result."""
        call = self.call
        if self._busy:
            raise LoopwrightError(
                f"{name} was called while {self._busy} was at work on the State of {call.path!r}. "
                "Await one block at a time, from the loop and not from a tool or a hook. "
                "For work on the side, call another agent."
            )
        self._busy = name
        try:
            yield
        finally:
            self._busy = ""
            if self._held and not self.pending:
                self.add_results(())

    async def make_move(self, move: str) -> Callable[[], None]:
        """Check that a resumed loop does what it did before, having added the same messages.

        The move is recorded at once, unless it is a mere request for a reply. Nothing rests on
        that until the reply is there, so the caller records it then, with the returned function.
        """
        added = self._added
        self._added = []
        if (recorder := self.call.recorder) is None:
            return lambda: None
        record = await recorder.check_move(move, added)
        if added or move != "think":
            record()
        return record

    def request(self, changes: Changes) -> None:
        """Make the changes now or, inside a tool call, when the calls of its turn have ended."""
        own = self.call
        current = CURRENT.get()
        for call in current.lineage() if current else ():
            if call.parent is own and isinstance(deferred := call.local, Changes):
                deferred.added += changes.added
                deferred.ending = deferred.ending or changes.ending
                return
        self.apply(changes)

    def apply(self, changes: Changes) -> None:
        target = self._held if self.pending or self._busy else self.transcript.messages
        target.extend(changes.added)
        self._added += changes.added
        if self.ending is None and (ending := changes.ending) is not None:
            self.stopped = self.ending = ending
            if isinstance(ending, StoppedByFinish):
                if ending.answer is ...:
                    self.set_answer(self.answer, truncated=self._truncated)
                else:  # a loop that hands on the cut-off text does not make it whole
                    truncated = self._truncated if ending.answer is self.answer else 0
                    self.set_answer(ending.answer, truncated=truncated)
                    self._answer_is_given = True

    def set_answer(self, answer: Any, *, truncated: int) -> None:
        if not self._answer_is_given:
            self.answer = answer
            self._answered = True
            self._truncated = truncated
            if isinstance(self.ending, StoppedByFinish):
                self.stopped = self.ending = StoppedByFinish(answer)

    async def take_messages(self) -> bool:
        """Add what was sent to the run as user messages, and say whether there were any."""
        sent = await self.inbox.take() if self.inbox else ()
        self.transcript.messages.extend(map(as_message, sent))
        return bool(sent)

    def add_reply(self, reply: Message, asker: Config) -> None:
        self.transcript.messages.append(reply)
        self.pending = reply.tool_calls
        self.asker = asker
        self.used_tools |= bool(reply.tool_calls)
        self.failures.notice = ""
        if self.inbox and self.conversation is not None:
            self.inbox.keep()

    def add_results(self, results: Iterable[Message]) -> None:
        self.transcript.messages += [*results, *self._held]
        self.pending = ()
        self._held = []

    async def report_pending(self) -> None:
        """Tell the memory of the calls that are under way, or a kill would hide their effects."""
        if self.conversation is not None and self.conversation.memory is not None:
            open_results = [Message("tool", NO_RESULT_YET, call_id=c.id) for c in self.pending]
            await self.conversation.report_tools([*self.transcript.messages, *open_results])

    def skip_pending(self) -> list[Message]:
        """Answer the pending calls as not run, and return those results."""
        results = [Message("tool", NOT_RUN, call_id=c.id, is_error=True) for c in self.pending]
        if results:
            self.add_results(results)
        return results

    def rewrite(self, messages: Iterable[Message]) -> None:
        """Go on from other messages. Earlier requests and results keep the ones that they had."""
        old = self.transcript
        self.transcript = Transcript(messages)
        self.unseen_tokens = 0
        if self.conversation is not None:
            self.conversation.rewrite(old.messages, self.transcript.messages)

    def close(self) -> Transcript:
        """Hand over a valid conversation, and let go of everything else."""
        self.skip_pending()
        self._final = MessagesSoFar(self.transcript)
        self._call = None
        self.inbox = None
        self.prompts = {}
        self.toolboxes = {}
        self.asker = None
        self.conversation = None
        # A block that the loop left running must not write into what the next call takes over.
        transcript = self.transcript
        self.transcript = Transcript(())
        return transcript
