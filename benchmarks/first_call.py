"""A new process that imports one peer, makes one model call, and prints what all that has cost."""

import asyncio
import json
import sys
import time
from contextlib import asynccontextmanager
from dataclasses import replace

from .peers import PEERS
from .process import check_nothing_was_refused, memory_mb, stay_on_loopback
from .work import FIRST_CALLS, WORKLOADS


async def first_call(name: str, workload: str, url: str) -> dict[str, float]:
    later = FIRST_CALLS[workload]
    adapter = asynccontextmanager(PEERS[name].adapters[later])
    # An adapter makes and checks one call as it starts, to open its connection.
    async with adapter(replace(WORKLOADS[later], url=url)):
        return {"cpu_ms": time.process_time() * 1e3, "rss_mb": memory_mb()}


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr  # some peers print
    stay_on_loopback()
    figures = asyncio.run(first_call(*sys.argv[1:]))
    check_nothing_was_refused()
    print(json.dumps(figures), file=answers, flush=True)
