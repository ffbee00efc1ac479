"""Files, reasoning and citations in messages, and the finer counts in usage."""

import pytest

from loopwright import Citation, ConfigError, File, LLMAgent, Memory, Message, Usage
from loopwright.models import Reply
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("name", "data", "kind"),
    [
        ("scan", b"%PDF-1.7 \xff", "application/pdf"),
        ("Notes.MD", "\ufeffGrüße".encode(), "text/markdown"),
        ("main.py", b"print(1)", "text/plain"),
        ("old.xls", b"\xd0\xcf\x11\xe0", "application/vnd.ms-excel"),
    ],
)
def test_a_file_knows_its_name_and_kind(tmp_path, name, data, kind):
    (tmp_path / name).write_bytes(data)
    file = File.from_file(tmp_path / name)
    assert (file.name, file.media_type) == (name, kind)


def test_a_web_address_shows_its_kind_or_is_a_pdf():
    assert File("https://example.com/a.csv?v=2").media_type == "text/csv"
    assert File("https://example.com/pdf/1706.03762").media_type == "application/pdf"


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: File("report.pdf"), "File.from_file"),
        (lambda: File.from_bytes("report.pdf"), "File.from_file"),
        (lambda: File.from_bytes(b"", name="a.txt"), "a.txt is empty"),
        (lambda: File.from_bytes("é".encode("cp1252"), name="a.csv"), "a.csv is not UTF-8"),
        (lambda: File.from_bytes("a,b".encode("utf-16-le"), name="a.csv"), "Save it as UTF-8"),
        (lambda: File.from_bytes(b"PK\x03\x04\xff"), "media_type="),
    ],
)
def test_a_file_that_no_model_could_read_is_refused(make, advice):
    with pytest.raises(ConfigError, match=advice):
        make()


async def test_reasoning_citations_and_their_counts_survive_a_store(tmp_path):
    said = Message(
        "assistant",
        "Lima.",
        files=(File.from_bytes(b"%PDF-1.7", name="a.pdf"),),
        reasoning="Peru.",
        citations=(Citation("Atlas", quote="Lima is the capital.", page=3, start=0, end=5),),
    )
    usage = Usage(10, 8, reasoning_tokens=5, cache_write_tokens=4)
    agent, memory = LLMAgent(name="a", model=ScriptedModel([Reply(said, usage)])), Memory()
    store = SQLiteStore(tmp_path / "runs.db")
    first = await agent.call("Where?", memory=memory, store=store, run_id="r")
    again = await agent.call("Where?", store=store, run_id="r")
    assert again.usage == first.usage
    assert ((usage + usage).reasoning_tokens, again.usage.cache_write_tokens) == (10, 4)
    assert Memory.from_json(memory.to_json())["a"][-1] == said
