"""What the kernel and the layers ask of a journal and of budgets."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol

from ..values.messages import Message
from ..values.request import SentRequest
from ..values.stops import Stopped
from ..values.usage import Usage

if TYPE_CHECKING:
    from .call import Call
    from .once import Once

Final = bool | Literal["if storable"]


class Codec(Protocol):
    """Turns an effect's value into the fields of a journal entry, and back."""

    @property
    def hint(self) -> Any: ...

    def encode(self, value: Any, given: Any) -> tuple[dict[str, Any], Any]: ...

    def decode(self, entry: dict[str, Any], given: Any) -> Any: ...


@dataclass(slots=True, eq=False, repr=False)
class Effect:
    """Work whose outcome a stored run records. `effects.effect` explains the fields."""

    work: Callable[[Any], Awaitable[Any]]
    given: Any
    tag: str
    codec: Codec | None
    once: Once | None
    wait: bool
    final: Final


@dataclass(slots=True, eq=False, repr=False)
class Trigger:
    """A moment at which one of a call's hooks is shown something."""

    name: str
    about: Any
    step: Call | None  # for a step's hooks
    prefix: str  # of the lane
    number: int  # of the hook among those of its name, from 1


class RunsFunction:
    """An agent whose work is one function, which a cancellation may leave running in its thread."""

    def value_of(self, call: Call, returned: Any) -> Any:
        """Return the value of the call's own work, given what that function has returned."""
        return returned


class Decision:
    """An outcome that depends on timing, such as that a deadline passed or who won a race.

    A replay could not work it out again, so a journal records it. This base class serves runs
    with no store, where nothing was ever decided and nothing is recorded.
    """

    made: dict[str, Any] | None = None  # the fields that an earlier run recorded

    async def record(self, error: Exception | None, cut: Usage, /, **fields: Any) -> None:
        """Record the decision, its error, and the usage of the work that a replay will skip."""

    def record_soon(self, error: Exception, cut: Usage) -> None:
        """Like `record`, for a deadline, which cannot wait. It goes with the next write."""

    def revise(self, **fields: Any) -> None:
        """Give the decision these fields in place of its own, with the next write."""

    def replay(self, error: Exception | None) -> None:
        """Count the skipped usage, and make the decision the cause of `error`."""

    def withdraw(self) -> None:
        """Drop the decision, because what led to it did not happen this time."""


class Recorder(Protocol):
    """One call's part in a journal."""

    key: str
    segment: str  # the last part of the key
    replaying: bool  # whether all that the call has done so far came from the journal

    @property
    def given_hash(self) -> str:
        """The hash of the call's message."""

    @property
    def has_ended(self) -> bool:
        """Whether the call finished in an earlier run, and should only replay in this one."""

    @property
    def has_caught_up(self) -> bool:
        """Whether the call has replayed all that earlier runs recorded of it."""

    @property
    def is_yet_to_run(self) -> bool:
        """Whether the call's own work starts afresh, with no outcome or children to replay."""

    @property
    def spent_earlier(self) -> Usage:
        """What earlier runs spent under this call's budget."""

    def perform(self, effect: Effect) -> Awaitable[Any]:
        """Replay the effect, or do it and record its outcome."""

    def take_claims(self, series_id: str) -> list[dict[str, Any]]:
        """Hand over the entries in which earlier runs claimed a start within this series."""

    def decision(self, tag: str, number: int | None = None) -> Awaitable[Decision]:
        """Return the call's next decision with this tag, or the one with this number."""

    def check_move(self, move: str, added: Sequence[Message]) -> Awaitable[Callable[[], None]]:
        """Raise `ReplayError` if the call did something else at this point of an earlier run.

        `added` is what the application has added to the conversation since its last move.
        Calling the result records the move, after which every replay must make it.
        """

    def fire_once(self, trigger: Trigger, fire: Callable[[], Awaitable[None]]) -> Awaitable[None]:
        """Await `fire()`, unless an earlier run has done so for this trigger."""

    def note_request(self, sent: SentRequest) -> Awaitable[None]:
        """Keep what a model is sent, for readers of the run."""

    def spend(self, usage: Usage) -> None:
        """Note usage, to be stored with the call's next entry."""

    def catches(self, error: BaseException, test: Callable[[Any], object]) -> bool:
        """Return `test(error)` as it was for the real exception, if this one is replayed."""

    def collect(self, error: Exception) -> None:
        """Mark a failure as handled for good, unless a resume asks for `retry_failed`."""

    def count_branches(self, change: int) -> None:
        """Count branches that are at work, so that the run does not pause without them."""

    def wait_for_reads(self) -> Awaitable[None]:
        """Wait until the calls that are looking for their entries have them."""

    def held_back(self) -> AbstractContextManager[None]:
        """Let the run pause while the call only waits for another one to end."""

    def when_live(self, callback: Callable[[], object]) -> None:
        """Call back when the call stops replaying."""

    def diverge(self, why: str) -> NoReturn:
        """End the run with a `ReplayError`."""

    async def flush(self) -> None:
        """Wait until all that is recorded has been stored."""


class UsageListener(Protocol):
    """Hears of everything that is spent beneath the call that opened it."""

    def charge(self, usage: Usage, reporter: object | None) -> None:
        """Take note of usage. `reporter` is the agent that spent it by itself, if one did."""


class Canceller(Protocol):
    """Something that can cancel a call from outside."""

    @property
    def reason(self) -> Stopped | None:
        """The stop reason of the calls that it has cancelled, if it gives one."""


class Resource(Protocol):
    """Something that a root call opened on the way, and must close when it ends."""

    async def close(self) -> None: ...
