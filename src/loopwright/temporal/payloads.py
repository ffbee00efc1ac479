"""All that passes through Temporal: a request with a run's id, and a short reply."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

# The names carry the version of these payloads.
WORKFLOW = "loopwright.run.v1"
ACTIVITY = "loopwright.perform.v1"
SIGNAL = "again"

# A worker replies with one of these, or with the JSON of an error that the store does not hold.
ENDED, FAILED, PAUSED, HANDED_ON = "ended", "failed", "paused", "handed on"
SLEEPING = "sleeping "  # and then for how many seconds
LEFT_ASLEEP = "left asleep"  # with no timer, for its caller to wake
WOKEN_BY_CALLER = "woken by caller"  # what such a run's header has as `nested`

TAKEOVER = 15
ATTEMPTS = 20


@dataclass(frozen=True, slots=True)
class RunRequest:
    """A request to resume a stored run. It travels as text, which any data converter carries."""

    run_id: str
    retry_failed: bool
    takeover: float
    attempts: int
    is_resume: bool  # unlike a repeated start, it asks for another try after a failure

    @classmethod
    def parse(cls, text: str) -> RunRequest:
        return cls(**json.loads(text))

    def text(self) -> str:
        return json.dumps(asdict(self))
