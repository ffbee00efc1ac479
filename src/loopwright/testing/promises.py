"""The promises that every flow keeps."""

from enum import Enum

_RECORD_IT = (
    "Let nothing but the parts' results steer the flow. Use context.race for the first to "
    "finish, context.step(..., timeout=) for a deadline, and context.choose for chance or the time."
)
_CATCH = "In an `except`, raise again unless context.catches(error)."


class Promise(Enum):
    """Each promise in words, and the usual way to keep it."""

    OUTPUT = (
        "A flow returns its work",
        "End every path through orchestrate with a `return`. If None is meant, say so in its "
        "annotation, as in `-> str | None`.",
    )
    REPLAY = (
        "A replay gives the same result and does no work",
        _RECORD_IT,
    )
    RESUME = (
        "A resume finishes the run and repeats no finished step",
        _RECORD_IT,
    )
    FAILURE = (
        "A failure reaches the caller as itself",
        "Run parts side by side with context.parallel or context.race, not in a task group. With "
        "errors='collect', look for exceptions among the values. Raise your own error `from` the "
        "part's.",
    )
    RECOVERY = (
        "A failed run can be resumed",
        "Raise the part's error, or your own `from` it.",
    )
    RETRY = (
        "A retry keeps its idempotency key",
        "Make all the tries with context.attempt, on one context.",
    )
    BUDGET = (
        "A spent budget is not hidden",
        f"{_CATCH} Or call context.end(..., completed=False).",
    )
    ABORT = (
        "An abort ends the flow and leaves its work",
        "Let cancellations pass. Run a judge with context.judge, and name the best work so far "
        "with context.keep.",
    )
    PAUSE = (
        "A question pauses the run",
        f"{_CATCH} Wait for a lock with context.holding.",
    )
    COMPLETED = (
        "Unfinished work is not called completed",
        "Return the part's Result and not its output, or call context.end(completed=False).",
    )
    DENIAL = (
        "A guard's denial is not taken for an output",
        "Run parts with context.step and context.judge, which end the flow there. After "
        "keep_going=True, look at the result's `stopped` before you use its output.",
    )
    HISTORY = (
        "A loop's steps and its history know what the judge said",
        "Run the judge with round.judge, on the round's own context. A Writer, Escalate and "
        "current_cycle() read what that records.",
    )
    FILES = (
        "A workspace is left with the files of the draft that is returned, and no rival's",
        "Name the winner of parallel branches with keep_conversation=. Make a draft that may be "
        "dropped with context.attempt, or in context.rounds and have it judged there.",
    )
    LOOP = (
        "A loop labels its rounds and forgets old ones",
        "Loop with `for round in context.rounds(label, limit)`, and run parts with round.step.",
    )
    TASKS = (
        "No step outlives the call",
        "Start no tasks: use context.parallel or context.race.",
    )
    SHARING = (
        "Calls at the same time share nothing",
        "Keep a call's state in local variables, not on self.",
    )
    STATE = (
        "A run resumes on a newly built flow",
        "What earlier calls left on self is gone after a restart. Read it with context.choose.",
    )
    COPY = (
        "replace({}) gives the same flow",
        "Build the flow from its constructor's arguments alone, without chance or the time.",
    )
    DIAGRAM = (
        "A diagram shows every part",
        "Pass all the parts to super().__init__, and number arrows by their place in self.parts.",
    )

    def __init__(self, text: str, fix: str) -> None:
        self.text = text
        self.fix = fix
