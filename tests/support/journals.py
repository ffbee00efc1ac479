"""Stores that stop at a chosen write, and steps that count their runs."""

from collections import Counter

import anyio

from loopwright import StoreError, as_agent


class Wrapped:
    def __init__(self, store):
        self.store = store

    def __getattr__(self, name):
        return getattr(self.store, name)


class Dying(Wrapped):
    """Takes so many writes and no more, which leaves the journal as a killed process would."""

    def __init__(self, store, writes):
        super().__init__(store)
        self.left = writes

    async def append(self, lease, entries):
        self.left -= bool(entries)
        if self.left < 0:
            raise StoreError("The process has died.")
        return await self.store.append(lease, entries)


class Slow(Wrapped):
    """Holds the first write that contains `text` until it is told to `go`."""

    def __init__(self, store, text):
        super().__init__(store)
        self.text = text
        self.writing, self.go = anyio.Event(), anyio.Event()

    async def append(self, lease, entries):
        if any(self.text in body for _, body in entries):
            self.writing.set()
            await self.go.wait()
        return await self.store.append(lease, entries)


class Steps:
    """Makes steps that append their name to a text, count their `runs`, and fail while `down`."""

    def __init__(self):
        self.runs = Counter()
        self.down = set()

    def __call__(self, name, **options):
        async def step(text):
            self.runs[name] += 1
            if name in self.down:
                raise ConnectionError(f"{name} is down")
            return f"{text} {name}"

        return as_agent(step, name=name, **options)


async def status(store, run_id="run"):
    return (await store.run(run_id)).status


async def contents(store, run_id="run"):
    return "\n".join(row.body for row in await store.read(run_id, limit=1_000_000))
