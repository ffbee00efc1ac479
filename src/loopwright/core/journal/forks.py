"""Copying a run as it was before one of its steps, to go on from there another way.

A journal's entries are in the order in which they were first written, so the run as it was at one
moment is the entries before one position. Those of calls that were still at work then have been
written again since, with an ending that is not the fork's, and are reset.
"""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ..runtime.tasks import uninterrupted
from ..values import checks
from ..values.errors import ConfigError, UnknownRunError
from ..values.traits import Shape
from .checkpoints import LATEST, Checkpoint, is_pruned, read_checkpoint
from .format.entries import HEADER, OUTCOME, ROOT, Entry, dump, load, places_of
from .format.shapes import shape_of
from .journal import checked_header, in_current_format
from .notices import notices_of
from .reader import all_rows
from .runs import checked_run_id, claim, give_back
from .store import Row, Store, checked_store
from .unchecked import GAP, SEAL, keys_above

_BEGINS = re.compile(r"[/:#]")  # what follows a call's key, in the keys beneath it
_LEADS_IN = re.compile(r"[:#][\w.+-]*before_cycle-\d+")  # a hook's entry, ahead of its round
_OF_A_BEGUN_CALL = ("name", "kind", "at", "shape", "role", "label", "outer", "calls", "withheld")
_OF_THE_ORIGINAL = (  # in its header
    *("memory_in_process", "memory_elsewhere", "history", "setbacks", "nested", "parameters"),
    *("inside", "inside_at", "rivals", "emptied"),
)


class _Calls:
    """The calls in a journal, and the points that they give."""

    def __init__(self, run_id: str, rows: list[Row], latest: Checkpoint | None) -> None:
        self.entries = {
            key: load(run_id, key, body)
            for _, key, body in rows
            if key.partition("/")[0] == ROOT and ":" not in key and "#" not in key
        }
        self.paths = {ROOT: ""}
        self.points: dict[str, str] = {}  # the key of the first call at each
        self.rounds: set[str] = set()  # those of the points that are a round, a branch or the like
        self._seen: Counter[str] = Counter()
        for key, entry in self.entries.items():  # parents come first
            if (above := self.paths.get(key.rpartition("/")[0])) is not None:
                self._add(key, entry, above)
        self._add_last_turns(rows)
        self.emptied: dict[str, str] = {}  # the points that are no more, as `points` had them
        self._drop_emptied(run_id, rows, latest)

    def _add_last_turns(self, rows: list[Row]) -> None:
        """Add each model agent's turn that called no tool. Its point is before its request."""
        turns: dict[str, int] = {}  # by the agent's key, the latest turn that called one
        requests: dict[str, str] = {}  # and the first request since
        for _, key, _ in rows:
            agent, is_request, _ = key.partition(":request-")
            if is_request:
                requests.setdefault(agent, key)
            elif key in self.paths and shape_of(self.entries[key]) is Shape.TOOL:
                agent = key.rpartition("/")[0]
                turns[agent] = places_of(key, self.entries[key])[-1][1]
                requests.pop(agent, None)
        for agent, key in requests.items():
            # Without tools, the one turn is the point of the agent itself.
            if agent in turns or agent == ROOT:
                self.points.setdefault(
                    f"{self.paths[agent]}/turn {turns.get(agent, 0) + 1}"[1:], key
                )
        positions = {key: position for position, key, _ in rows}
        self.points = dict(sorted(self.points.items(), key=lambda point: positions[point[1]]))

    def call_at(self, point: str) -> Entry:
        """Return the entry of the call that begins at a point, or that makes its request."""
        return self.entries[self.points[point].partition(":")[0]]

    def _drop_emptied(self, run_id: str, rows: list[Row], latest: Checkpoint | None) -> None:
        """What a guard has emptied cannot be replayed, so a fork must not begin among it."""
        header = next((load(run_id, key, body) for _, key, body in rows if key == HEADER), {})
        first = header.get("emptied", math.inf)
        late = {row.key for row in rows if row.position >= first}
        if latest and latest.emptied:
            late.update(_among_emptied_rounds(rows, *latest.emptied))
        late.update(_among_sealed_steps(run_id, rows))
        sealed = {
            key.partition("#")[0] for _, key, body in rows if SEAL in key and '"said"' in body
        }
        for point, key in list(self.points.items()) if sealed or late else ():
            is_sealed = "withheld" in self.call_at(point) and not sealed.isdisjoint(keys_above(key))
            if is_sealed or key in late:
                self.emptied[point] = self.points.pop(point)

    def _add(self, key: str, entry: Entry, path: str) -> None:
        for word, number, _ in places_of(key, entry):
            if word:
                path = f"{path}/{word} {number}" if number else f"{path}/{word}"
                self.points.setdefault(path[1:], key)
                self.rounds.add(path[1:])
        path = f"{path}/{entry['name']}"
        self._seen[path] += 1
        if (count := self._seen[path]) > 1:  # the same agent again, in the same round
            path = f"{path} #{count}"
        self.paths[key] = path
        self.points[path[1:]] = key

    def find(self, run_id: str, before: str) -> str:
        """Return the point that `before` names, in full or by its end."""
        root = self.entries[ROOT]["name"] if ROOT in self.entries else ""
        for whole in (before, before.removeprefix(f"{root}/")):
            if whole in self.points:
                return whole
        found = [point for point in self.points if point.endswith(f"/{before}")]
        if len(found) == 1:
            return found[0]
        if found:
            raise ConfigError(
                f"Run {run_id!r} came to {before!r} {len(found)} times. Say which, such as "
                f"before={found[0]!r} or before={found[-1]!r}."
            )
        first = before.removeprefix(f"{root}/").partition("/")[0]
        has_any_left = any(point.startswith(f"{first}/") for point in self.points)
        is_all_gone = first in self.emptied and not has_any_left  # so no other spelling would help
        if is_all_gone or any(f"/{point}".endswith(f"/{before}") for point in self.emptied):
            raise ConfigError(
                f"Run {run_id!r} no longer has the steps that led to {before!r}: they held text "
                "that a guard had not passed. Fork at one of its fork_points, or start a new run."
            )
        outermost = [point for point in self.points if "/" not in point]
        if not outermost:
            raise ConfigError(f"Run {run_id!r} has no steps to fork at. Start a new run instead.")
        nearest = checks.nearest(before, list(self.points)[-200:])
        raise ConfigError(
            f"Run {run_id!r} never reached {before!r}, or that part of it has been pruned."
            f"{nearest} Its points go from "
            f"{outermost[0]!r} to {outermost[-1]!r}; fork_points lists them all."
        )


def _among_emptied_rounds(rows: list[Row], first: int, number: int) -> Iterator[str]:
    """Yield the keys after the position `first`, up to a checkpoint with at least this number."""
    for position, key, _ in rows:
        if key.startswith(f"{LATEST}-") and int(key.rpartition("-")[2]) >= number:
            return
        if position > first:
            yield key


def _among_sealed_steps(run_id: str, rows: list[Row]) -> Iterator[str]:
    """Yield the keys before which some steps have been emptied, and not yet sealed."""
    indexes = {row.key: index for index, row in enumerate(rows)}
    # A call begins with its first row, which may be that of its hook or of its question.
    begins = {row.key.partition("#")[0]: index for index, row in reversed(list(enumerate(rows)))}
    for end, (_, key, body) in enumerate(rows):
        if GAP in key:
            start = indexes.get(load(run_id, key, body)["after"], end)
            calls = (row.key.partition("#")[0] for row in rows[start + 1 : end])
            yield from (call for call in calls if begins[call] > start)


async def fork_points(run_id: str, *, store: Store) -> list[str]:
    """Return what `before=` may be in a fork of this run, in the order in which it came to them.

    A point is the path of a step or of a round, such as `"cycle 3"` or `"cycle 3/critic"`. A model
    agent's turn lies between the reply and its tool calls or, with none, before the request.
    Raises `UnknownRunError`.
    """
    await checked_store(store).run(checked_run_id(run_id))
    rows = await all_rows(store, run_id)
    return list(_Calls(run_id, rows, await read_checkpoint(store, run_id)).points)


async def fork_run(
    run_id: str,
    *,
    store: Store,
    before: str,
    new_id: str | None = None,
    repeat_effects: bool = False,
    flow: str | None = None,
) -> str:
    """Leave a copy of a run as it was `before` a point, for `resume`, and return the copy's id.

    This is the first half of `BaseAgent.fork`, which describes the arguments. `flow` is the name
    of the flow that will resume it, if that is another. Doing it twice gives one run.
    """
    info = await checked_store(store).run(checked_run_id(run_id))
    new_id = os.urandom(12).hex() if new_id is None else checked_run_id(new_id)
    if not isinstance(before, str):
        raise ConfigError(f'before must be a point, such as before="cycle 3", not {before!r}.')
    rows = await all_rows(store, run_id)
    latest = await read_checkpoint(store, run_id)  # after the rows, so it knows all that is emptied
    calls = _Calls(run_id, rows, latest)
    point = calls.find(run_id, before)
    cut = _first_row(rows, calls.points[point], is_round=point in calls.rounds)
    copy = _Copy(run_id, calls, rows[:cut], rows[cut:])
    if not repeat_effects:
        copy.refuse_repeats(point)
    if latest is not None:
        follows_emptied = latest.emptied and rows[cut].position > latest.emptied[0]
        if follows_emptied or await is_pruned(store, run_id, latest):
            copy.start_from_checkpoint(point, latest)
    origin = {"run_id": run_id, "before": point}
    changes = {"forked_from": origin, "forked_at": calls.call_at(point)["at"]}
    entries = copy.entries(changes, flow or info.flow)

    if await _is_made(store, new_id, origin):
        return new_id
    lease = await claim(store, new_id, flow or info.flow)
    try:
        if not await _is_made(store, new_id, origin):
            if info.tags:  # first, so that erasing by tags finds whatever is copied
                await store.tag(lease, info.tags)
            header = load(new_id, HEADER, dict(entries)[HEADER])
            await store.append(lease, [*entries, *notices_of(header)])
    finally:
        await uninterrupted(lambda: give_back(store, lease))
    return new_id


async def _is_made(store: Store, new_id: str, origin: Entry) -> bool:
    """Say whether this very fork exists, and refuse an id that another run has."""
    try:
        row = await store.find(new_id, HEADER)
    except UnknownRunError:
        return False
    if row is not None and load(new_id, HEADER, row.body).get("forked_from") != origin:
        raise ConfigError(f"There is already a run {new_id!r}. Give the fork another new_id.")
    return row is not None


def _first_row(rows: list[Row], call: str, *, is_round: bool) -> int:
    """Return the index of the first row that belongs to a call, or to the round that it begins."""
    first = next(
        index
        for index, (_, key, _) in enumerate(rows)
        if key == call or (key.startswith(call) and _BEGINS.match(key, len(call)))
    )
    parent = call.rpartition("/")[0]
    while is_round and _LEADS_IN.fullmatch(rows[first - 1].key.removeprefix(parent)):
        first -= 1
    return first


class _Copy:
    """The entries of a fork, from the rows before its point and those after it."""

    def __init__(self, run_id: str, calls: _Calls, kept: list[Row], dropped: list[Row]) -> None:
        self._run_id = run_id
        self._calls = calls
        self._kept = kept
        self._dropped = dropped
        self._checkpoint: Checkpoint | None = None
        self._at_work = {ROOT}  # the calls that went on after the point
        for _, key, _ in dropped:
            call = re.split("[:#]", key)[0]
            while call and call not in self._at_work:
                self._at_work.add(call)
                call = call.rpartition("/")[0]

    def refuse_repeats(self, point: str) -> None:
        redone = [*self._dropped, *(row for row in self._kept if row.key in self._at_work)]
        for _, key, body in redone:
            if "#" in key or not ('"once":' in body or '"claim":' in body):
                continue
            entry = load(self._run_id, key, body)
            if entry.get("once") or "claim" in entry:  # a claim shares another attempt's start
                path = self._calls.paths.get(key.partition(":")[0], key).lstrip("/")
                raise ConfigError(
                    f"A fork of run {self._run_id!r} before {point!r} could repeat {path!r}, which "
                    "is at_most_once or was approved, and has started. Fork after it, or pass "
                    "repeat_effects=True (--repeat-effects) if it may happen again."
                )

    def start_from_checkpoint(self, point: str, latest: Checkpoint) -> None:
        """Leave out what the last checkpoint covers, since not all of it is there to replay."""
        rows = (row for row in reversed(self._kept) if row.key.startswith(f"{LATEST}-"))
        row = next(rows, None)
        found = row and Checkpoint.from_json(load(self._run_id, row.key, row.body))
        if found is None or found.emptied != latest.emptied:
            gone = "pruned, or emptied of unchecked text" if latest.emptied else "pruned"
            raise ConfigError(
                f"The cycles of run {self._run_id!r} round {point!r} have been {gone}. Fork at a "
                "later point, or start a new run."
            )
        self._kept = [row for row in self._kept if not found.covers(row.position)]
        loops = {name: loop | {"since": 0} for name, loop in found.loops.items()}
        self._checkpoint = replace(
            found, oldest=found.number + 1, covered=(), loops=loops, requests={}, emptied=()
        )

    def entries(self, header_fields: Entry, flow: str) -> list[tuple[str, str]]:
        states = {loop["state"] for loop in (self._checkpoint or Checkpoint()).loops.values()}
        retaken = self._messages_taken_later()
        entries = []
        for _, key, body in self._kept:
            # An answer is also in the entry of the call that asked.
            if key == OUTCOME or key[0] in "?#" or ("#loop-" in key and key not in states):
                continue
            if key == HEADER:
                body = dump(self._header(load(self._run_id, key, body)) | header_fields)
            elif key in self._at_work:
                entry = self._calls.entries[key]
                begun = {name: entry[name] for name in _OF_A_BEGUN_CALL if name in entry}
                body = dump({"state": "begun"} | begun | ({"name": flow} if key == ROOT else {}))
            elif "#sent-" in key:
                entry = load(self._run_id, key, body) | {"position": 0}  # in the original's inbox
                is_unread = (entry["taker"], int(key.rpartition("-")[2]) - 1) in retaken
                body = dump(entry | {"taker": None} if is_unread else entry)
            entries.append((key, body))
        if self._checkpoint is not None:
            entries.append((LATEST, dump(self._checkpoint.to_json())))
        return entries

    def _header(self, header: Entry) -> Entry:
        checked_header(self._run_id, header)
        own = {name: value for name, value in header.items() if name not in _OF_THE_ORIGINAL}
        own.setdefault("context_salt", own["nonce"])  # of the hashes in the entries that it copies
        # With a new nonce, a service takes what the fork does for new requests, as they are.
        return own | in_current_format(own) | {"nonce": os.urandom(16).hex()}

    def _messages_taken_later(self) -> set[tuple[str, int]]:
        return {
            (key.partition(":")[0], number)
            for _, key, body in self._dropped
            if ":inbox-" in key
            for number in load(self._run_id, key, body).get("messages", ())
        }
