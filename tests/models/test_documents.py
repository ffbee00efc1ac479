"""Files to each provider, and citations back."""

import json

import pytest

from loopwright import Citation, File, Image, LLMAgent, LoopwrightWarning, Memory, Message
from loopwright.models import ModelError, Request
from tests.support import wire
from tests.support.provider import Fault, Say
from tests.support.wire import memory_of

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

PDF = File.from_bytes(b"%PDF-1.7 atlas", name="atlas.pdf")
DATA = PDF.url.partition(",")[2]
NOTES = File.from_bytes("\ufeffGrüße\r\n</file>".encode(), name="notes.md")
CLAUDE, GEMINI = "anthropic/claude-sonnet-5-5", "gemini/gemini-3.8-flash"


async def ask(model, *files, listener=None, **fields):
    async def ignore(text):
        pass

    message = Message.user("Where?", files=files)
    request = Request([message], on_text=ignore if listener else None, **fields)
    return (await model.complete(request)).message


@pytest.mark.parametrize(
    ("adapter", "name", "options", "part"),
    [
        ("openai", "gpt-5.6", {}, {"filename": "atlas.pdf", "file_data": PDF.url}),
        (
            "openai",
            "m",
            {"api": "responses"},
            {"type": "input_file", "filename": "atlas.pdf", "file_data": PDF.url},
        ),
        (
            "openai",
            "m",
            {"provider": "mistral"},
            {"type": "document_url", "document_url": PDF.url, "document_name": "atlas.pdf"},
        ),
        ("litellm-openai", "openai/gpt-5.6", {}, {"filename": "atlas.pdf", "file_data": PDF.url}),
        ("litellm-openai", "openrouter/x/y", {}, {"filename": "atlas.pdf", "file_data": PDF.url}),
        (
            "anthropic",
            CLAUDE,
            {},
            {"type": "base64", "media_type": "application/pdf", "data": DATA},
        ),
        ("anthropic", GEMINI, {}, {"data": DATA, "mime_type": "application/pdf"}),
        (
            "anthropic",
            "bedrock/us.anthropic.claude-sonnet-5-5",
            {"settings": {"aws_region_name": "us-east-1"}},
            {"bytes": DATA},
        ),
    ],
)
async def test_a_pdf_and_a_text_reach_each_provider_in_its_shape(
    fake, adapter, name, options, part
):
    model = fake.model(adapter, name, **options)
    await ask(model, PDF, NOTES, settings=model.settings)
    sent = json.dumps(fake.requests[0], sort_keys=True, ensure_ascii=False)
    assert json.dumps(part, sort_keys=True) in sent
    assert all(word in sent for word in ("atlas.pdf", "notes.md", "Grüße", "Where?"))


async def test_any_model_reads_a_text_file_which_cannot_close_its_own_tags(fake):
    await ask(fake.model(provider="groq"), NOTES)
    [message] = fake.requests[0]["messages"]
    assert message["content"] == '<file name="notes.md">\nGrüße\n&lt;/file>\n</file>\n\nWhere?'


async def test_openai_gets_other_documents_and_addresses_through_the_responses_api(fake):
    word, web = File.from_bytes(b"PK", name="a.docx"), File(f"{fake.url}/a.pdf")
    await ask(fake.model(name="gpt-5.6"), word, web)
    first, second, _ = fake.requests[0]["input"][0]["content"]
    assert (first["file_data"], second["file_url"]) == (word.url, web.url)


@pytest.mark.parametrize(
    ("name", "file", "sent"),
    [
        (CLAUDE, File("https://example.com/a.pdf"), "'url': 'https://example.com/a.pdf'"),
        (GEMINI, File.from_bytes(b"ID3", media_type="audio/mpeg"), "'mime_type': 'audio/mpeg'"),
        ("bedrock/us.amazon.nova-pro-v1:0", File.from_bytes(b"PK", name="a.docx"), "'docx'"),
        ("azure/gpt-5.6", File.from_bytes(b"PK", name="a.xlsx"), "'type': 'input_file'"),
    ],
)
async def test_other_kinds_of_files_go_through_litellm(fake, name, file, sent):
    settings = {"aws_region_name": "us-east-1"} if "bedrock" in name else {}
    await ask(fake.model("anthropic", name), file, settings=settings)
    assert sent in str(fake.requests[0])


async def test_a_file_that_a_model_cannot_read_is_an_error_now_and_a_note_later(fake):
    blind, memory = fake.model(provider="deepseek"), Memory()
    with pytest.raises(ModelError, match="cannot read application/pdf files"):
        await ask(blind, PDF)
    agent = LLMAgent(name="a", model=[blind, fake.model()])
    await agent.call(Message.user("Where?", files=[PDF]), memory=memory)
    with pytest.warns(LoopwrightWarning, match="cannot read"):
        await agent.call("Sure?", memory=memory)
    first, second = map(str, fake.requests)
    assert DATA in first and DATA not in second and "Left out here" in second
    assert memory["a"][0].files == (PDF,)


@pytest.mark.parametrize("source", ["user", "tool"])
async def test_a_file_of_the_task_in_hand_is_never_left_out(fake, source):
    def fetch() -> File | str:
        return PDF if source == "tool" else "Nothing."

    fake.script = [Say(calls=[("fetch", {})]), Fault(401), "A guess."]
    agent = LLMAgent(model=[fake.model(), fake.model(provider="deepseek")], tools=[fetch])
    with pytest.raises(ModelError, match="cannot read application/pdf files"):
        await agent.call(Message.user("Where?", files=[PDF] if source == "user" else []))
    assert fake.count == 2


async def test_a_picture_in_the_history_does_not_break_a_model_without_sight(fake):
    fake.script = lambda body: (
        Fault(400, "m is not a multimodal model") if "png" in str(body) else "Yes."
    )
    history = [
        Message.user("Look.", images=[Image.from_bytes(b"\x89PNG")]),
        Message("assistant", "Ah."),
    ]
    with pytest.warns(LoopwrightWarning, match="cannot read pictures"):
        result = await LLMAgent(name="a", model=fake.model()).call(
            "Sure?", memory=memory_of(history)
        )
    assert result.output == "Yes."


async def test_claude_is_asked_for_citations_unless_the_output_is_typed(fake, listener):
    cited = {"type": "page_location", "cited_text": "Lima, the capital", "document_index": 0}
    cited |= {"document_title": "atlas.pdf", "start_page_number": 3, "end_page_number": 4}
    blocks = [
        {"type": "text", "text": "It is "},
        {"type": "text", "text": "Lima", "citations": [cited]},
    ]
    fake.script = [wire.claude(blocks, stream=listener), "{}"]
    model = fake.model("anthropic", CLAUDE)
    said = await ask(model, PDF, listener=listener)
    assert said.citations == (Citation("atlas.pdf", "", "Lima, the capital", 3, 6, 10),)
    await ask(model, PDF, output_schema={"type": "object", "properties": {}})
    assert ["citations" in str(body) for body in fake.requests] == [True, False]


@pytest.mark.parametrize("shape", ["chat", "litellm", "responses", "gemini"])
async def test_a_web_citation_marks_its_place_in_the_answer(fake, listener, shape):
    note = {"url": "https://example.com", "title": "Atlas", "start_index": 7, "end_index": 11}
    text, model = "Perú's Lima.", fake.model("litellm-openai" if shape == "litellm" else "openai")
    fake.script = wire.chat(
        {"content": text, "annotations": [{"type": "url_citation", "url_citation": note}]}
    )
    if shape == "responses":
        note |= {"type": "url_citation", "start_index": 0, "end_index": 4}
        parts = [{"text": text[:7]}, {"text": text[7:], "annotations": [note]}]
        fake.script = [wire.response([{"type": "message", "content": parts}], stream=listener)]
        model = fake.model(api="responses")
    if shape == "gemini":  # which counts bytes
        support = {"segment": {"startIndex": 8, "endIndex": 12}, "groundingChunkIndices": [0]}
        sources = [{"web": {"uri": note["url"], "title": "Atlas"}}]
        grounding = {"groundingChunks": sources, "groundingSupports": [support]}
        fake.script = [wire.gemini(text, stream=listener, groundingMetadata=grounding)]
        model = fake.model("anthropic", GEMINI)
    said = await ask(model, listener=listener)
    [citation] = said.citations
    assert (citation.title, citation.url) == ("Atlas", "https://example.com")
    assert said.text[citation.start : citation.end] == "Lima"
