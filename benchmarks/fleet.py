"""Runs a second on 1, 2 and 4 workers, where the CPU goes, and how long a take-over takes.

    python benchmarks/fleet.py

It starts Postgres and Temporal's development server itself, as scripts/test-services does, and
takes two to five minutes. It needs Linux. Every process shares this machine, so keep it quiet.
"""

import argparse
import asyncio
import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from loopwright import CycleFlow, LLMAgent, MapFlow
from loopwright.stores import PostgresStore
from loopwright.temporal import Fleet, Worker
from loopwright.testing import ScriptedModel, ScriptedReply

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.child import ROOT
from benchmarks.page import write_sections
from benchmarks.tables import table
from tests.support.services import Postgres, Temporal

REQUESTS = 3  # in each run


async def hold(_):
    print("holding", flush=True)
    await asyncio.Event().wait()


async def serve(settings):
    model = ScriptedModel(lambda _: ScriptedReply("word " * 200, delay=settings.latency))
    write = CycleFlow([LLMAgent(name="writer", model=model)], cycles=REQUESTS, name="write")
    worker = Worker(
        [write, hold],
        store=PostgresStore(os.environ["DATABASE_URL"]),
        task_queue=settings.serve,
        concurrency=settings.concurrency,
        grace=0,
    )
    signal.signal(signal.SIGTERM, lambda *_: worker.stop())
    async with worker:
        print("serving", flush=True)
        await worker.wait()


@asynccontextmanager
async def worker_process(task_queue):
    process = await asyncio.create_subprocess_exec(
        sys.executable, __file__, *sys.argv[1:], "--serve", task_queue, stdout=subprocess.PIPE
    )
    try:
        if await process.stdout.readline() != b"serving\n":
            raise SystemExit("A worker did not start.")
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def cpu_seconds(pid, *, children):
    """Return the CPU time of a process, with that of its children, alive or ended, if asked."""
    total = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            if path.parent.name == str(pid) or (children and fields[1] == str(pid)):
                total += sum(map(int, fields[11 : 15 if children else 13]))
    return total / os.sysconf("SC_CLK_TCK")


async def throughput(store, servers, workers, settings):
    queue = f"batch-{workers}"
    batch = MapFlow(Fleet(store=store, task_queue=queue).flow("write"), concurrency=settings.runs)
    async with AsyncExitStack() as stack:
        crew = [await stack.enter_async_context(worker_process(queue)) for _ in range(workers)]

        def cpu():
            return [
                *(cpu_seconds(server.process.pid, children=True) for server in servers),
                sum(cpu_seconds(worker.pid, children=False) for worker in crew),
                time.process_time(),
            ]

        await batch.call(["warm up"] * 4 * workers)
        before, started = cpu(), time.perf_counter()
        result = await batch.call([f"topic {n}" for n in range(settings.runs)])
        seconds, after = time.perf_counter() - started, cpu()
    if result.usage.requests != settings.runs * REQUESTS:
        raise SystemExit(f"The runs made {result.usage.requests} requests.")
    ceiling = workers * settings.concurrency / (REQUESTS * settings.latency)
    each = [f"{(b - a) / settings.runs * 1000:.1f}" for a, b in zip(before, after, strict=True)]
    return [str(workers), f"{settings.runs / seconds:.1f}", f"{ceiling:.1f}", *each]


async def take_over(store, how, takeover):
    """Return the seconds from signalling a worker until another is at work on its run."""
    queue = os.urandom(6).hex()
    fleet = Fleet(store=store, task_queue=queue, takeover=takeover)
    async with worker_process(queue) as first:
        run_id = await fleet.start("hold", None)
        await first.stdout.readline()
        async with worker_process(queue) as second:
            first.send_signal(how)
            started = time.perf_counter()
            if await second.stdout.readline() != b"holding\n":
                raise SystemExit("The second worker did not take the run.")
            seconds = time.perf_counter() - started
            await fleet.abort(run_id)
    return seconds


async def measure(servers, settings):
    print(
        f"{settings.runs} runs of {REQUESTS} requests of {settings.latency} s, "
        f"{settings.concurrency} at once on a worker (which sets the ceiling); "
        f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start\n"
    )
    async with PostgresStore(os.environ["DATABASE_URL"]) as store:
        rates = [await throughput(store, servers, each, settings) for each in settings.workers]
        signals = []
        for how in signal.SIGKILL, signal.SIGTERM:
            times = [await take_over(store, how, settings.takeover) for _ in range(3)]
            signals.append([how.name, f"{statistics.median(times):.2f}"])
    head = ["workers", "runs a second", "ceiling", "CPU ms a run: Temporal", "Postgres"]
    tables = table([*head, "workers", "caller"], rates)
    tables += "\n\n" + table(["signal", "seconds to take over"], signals)
    print(tables)
    if settings.write_docs:
        write_sections({"fleet": tables}, ROOT / "docs")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--concurrency", type=int, default=50, help="runs at once on a worker")
    parser.add_argument("--latency", type=float, default=1.0, help="seconds for a model request")
    parser.add_argument("--takeover", type=float, default=5.0, help="the heartbeat timeout")
    parser.add_argument("--write-docs", action="store_true", help="update docs/performance.md")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.serve:
        return asyncio.run(serve(settings))
    for name in [name for name in os.environ if name.startswith(("PG", "TEMPORAL_"))]:
        del os.environ[name]
    os.environ["TEMPORAL_CONFIG_FILE"] = os.devnull
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    with Temporal() as temporal, Postgres() as postgres:
        os.environ.update(DATABASE_URL=postgres.url, TEMPORAL_ADDRESS=temporal.address)
        return asyncio.run(measure([temporal, postgres], settings))


if __name__ == "__main__":
    main()
