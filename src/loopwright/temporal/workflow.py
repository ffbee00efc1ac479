"""The workflow: one activity, which Temporal gives to another worker if its heartbeats stop.

While the run sleeps, the workflow waits on a timer, and no worker has it.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from .payloads import ACTIVITY, ENDED, HANDED_ON, PAUSED, SIGNAL, SLEEPING, WORKFLOW, RunRequest


@workflow.defn(name=WORKFLOW, sandboxed=False)
class RunWorkflow:
    def __init__(self) -> None:
        self._again: str | None = None

    @workflow.signal(name=SIGNAL)
    def again(self, request: str) -> None:
        if self._again is None or RunRequest.parse(request).is_resume:
            self._again = request

    @workflow.run
    async def run(self, request: str) -> str:
        while True:
            self._again = None
            reply = await _perform(request)
            if reply.startswith(SLEEPING):
                await self._sleep(float(reply.removeprefix(SLEEPING)))
                # What was asked of this resume, such as `retry_failed`, is not asked of the next.
                request = replace(RunRequest.parse(request), retry_failed=False).text()
                if workflow.info().is_continue_as_new_suggested():  # or its history would overflow
                    workflow.continue_as_new(self._again or request)
            elif reply != HANDED_ON and not self._is_wanted_again(reply):
                return reply
            request = self._again or request

    async def _sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await workflow.wait_condition(lambda: self._again is not None, timeout=seconds)

    def _is_wanted_again(self, reply: str) -> bool:
        """A request may have come between the run's stop and the news of it."""
        if self._again is None:
            return False
        request = RunRequest.parse(self._again)
        if reply == ENDED:
            return request.retry_failed
        return reply == PAUSED or request.is_resume


async def _perform(text: str) -> str:
    request = RunRequest.parse(text)
    activity = workflow.start_activity(
        ACTIVITY,
        text,
        start_to_close_timeout=timedelta(days=3650),
        heartbeat_timeout=timedelta(seconds=request.takeover),
        retry_policy=RetryPolicy(
            initial_interval=timedelta(seconds=0.1),
            maximum_interval=timedelta(seconds=10),
            maximum_attempts=request.attempts,
        ),
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )
    try:
        return str(await asyncio.shield(activity))
    except asyncio.CancelledError:  # which stands, whatever the worker then replies
        activity.cancel()
        await asyncio.gather(activity, return_exceptions=True)
        raise
