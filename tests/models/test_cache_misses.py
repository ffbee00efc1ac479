import pathlib

import pytest

from loopwright import Cache, LLMAgent
from loopwright.datasets import read_rows, run_rows
from loopwright.testing import ScriptedModel

pytestmark = pytest.mark.anyio


async def test_many_misses_read_the_folder_once_and_each_finds_its_own_entry(tmp_path, monkeypatch):
    rows, folder = [{"text": f"question {n}"} for n in range(80)], tmp_path / "cache"
    agent = LLMAgent(model=ScriptedModel(lambda _: "x"), system_prompt="old")
    await run_rows(agent, rows, cache=Cache(folder))
    reads, read_bytes = [], pathlib.Path.read_bytes
    monkeypatch.setattr(
        pathlib.Path, "read_bytes", lambda path: reads.append(path) or read_bytes(path)
    )
    edited = agent.replace({"system_prompt": "new"})
    await run_rows(edited, rows, cache=Cache(folder, "replay"), out=tmp_path / "out.jsonl")
    assert len(reads) < 10 * len(rows)
    for row in read_rows(tmp_path / "out.jsonl"):
        changes = [line for line in row["error"].splitlines() if line[:2] in ("- ", "+ ")]
        assert changes == ['- "system": "old",', '+ "system": "new",']
