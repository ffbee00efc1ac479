"""The ways in which an application cancels a call, and a check that no task outlives one."""

import asyncio
from contextlib import asynccontextmanager

import anyio
import pytest


async def by_scope(flow, message, ready, **options):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: flow.call(message, **options))
        await ready.wait()
        tasks.cancel_scope.cancel()


async def by_task(flow, message, ready, **options):
    task = asyncio.ensure_future(flow.call(message, **options))
    await ready.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def by_abort(flow, message, ready, **options):
    async with flow.start(message, **options) as run:
        await ready.wait()
        run.abort()
        await run.result()


async def by_leaving(flow, message, ready, **options):
    async with flow.start(message, **options):
        await ready.wait()


every_cancellation = pytest.mark.parametrize(
    ("anyio_backend", "cancel"),
    [
        *(
            (backend, way)
            for backend in ("asyncio", "trio")
            for way in (by_scope, by_abort, by_leaving)
        ),
        ("asyncio", by_task),
    ],
)


@asynccontextmanager
async def no_task_left():
    before = {task.id for task in anyio.get_running_tasks()}
    yield
    await anyio.lowlevel.checkpoint()
    assert [task for task in anyio.get_running_tasks() if task.id not in before] == []
