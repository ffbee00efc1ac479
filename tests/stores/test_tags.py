"""Finding runs by their tags, a page at a time."""

import pytest

from loopwright import ConfigError, OwnershipError, Paused, UnknownRunError, as_agent, ask
from tests.support.stores import sql

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("empty_store_file")]


async def tagged(store, run_id, status="finished", **tags):
    lease = await store.claim(run_id, flow="f")
    await store.tag(lease, tags)
    await store.release(lease, status)


async def ids(store, **options):
    return "".join(run.run_id for run in await store.runs(**options))


async def test_runs_must_have_every_tag_and_the_status(store):
    await tagged(store, "a", tenant="acme", user="ann")
    await tagged(store, "b", tenant="other", user="ann")
    await tagged(store, "c", "paused", tenant="acme", user="bob")
    await tagged(store, "d")
    assert await ids(store, tags={"tenant": "acme"}) == "ac"
    assert await ids(store, tags={"user": "ann", "tenant": "acme"}) == "a"
    assert await ids(store, tags={"tenant": "acme"}, status="paused") == "c"
    assert await ids(store, tags={"user": "acme"}) == ""
    assert await ids(store, tags={}) == "abcd"
    assert (await store.run("c")).tags == {"tenant": "acme", "user": "bob"}
    assert len(set(await store.runs())) == 4


async def test_any_text_serves_as_a_tag(store):
    odd = {"nul\0": "\ud800 é", "'; --": "%s ? {now}", "": ""}
    await tagged(store, "a", **odd)
    await tagged(store, "b", nul="\0\ud800 é")
    assert [run.tags for run in await store.runs(tags=odd)] == [odd]
    assert await ids(store, tags={"nul\0": "\ud800 é"}) == "a"


async def test_a_later_tag_replaces_only_its_namesake(store):
    await tagged(store, "a", stage="draft", user="ann")
    await tagged(store, "a", stage="final")
    assert (await store.run("a")).tags == {"stage": "final", "user": "ann"}
    assert await ids(store, tags={"stage": "draft"}) == ""


async def test_only_the_owner_tags(store):
    lease = await store.claim("a", flow="f")
    await store.claim("a", force=True)
    with pytest.raises(OwnershipError):
        await store.tag(lease, {"user": "ann"})


@pytest.mark.parametrize("tags", [None, {"user": "ann"}])
async def test_pages_go_on_past_a_deleted_run(store, location, tags):
    for run_id in "edcba":
        await tagged(store, run_id, user="ann")
    assert await ids(store, tags=tags, limit=2, after="d") == "cb"
    pages, last = [], None
    while page := await store.runs(tags=tags, limit=2, after=last):
        pages.append("".join(run.run_id for run in page))
        for last in page:
            await store.delete(last.run_id)
    assert pages == ["ed", "cb", "a"]
    assert sql(location, "SELECT * FROM loopwright_tags") == []


async def test_bad_filters_name_the_fix(store):
    for options, complaint in [
        ({"tags": {"user": 7}}, "Pass str"),
        ({"tags": ["user"]}, "map names to texts"),
        ({"tags": {"user": "x" * 1001}}, "1,000 characters"),
        ({"limit": 0}, "limit must be"),
        ({"after": 3}, "must be text"),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            await store.runs(**options)
    with pytest.raises(UnknownRunError):
        await store.runs(after="nope")


async def test_a_call_tags_its_run_and_a_resume_keeps_or_adds_to_them(store):
    flow = as_agent(ask)
    with pytest.raises(Paused):
        await flow.call("Sure?", store=store, run_id="a", tags={"user": "ann"})
    assert await ids(store, tags={"user": "ann"}, status="paused") == "a"
    await flow.resume("a", store=store, human=lambda _: "Yes", tags={"approver": "bob"})
    assert (await store.run("a")).tags == {"user": "ann", "approver": "bob"}


async def test_tags_that_would_label_nothing_are_refused(store):
    async def outer(text):
        return await as_agent(str).call(text, tags={"user": "ann"})

    with pytest.raises(ConfigError, match="tags needs a store"):
        await outer("Hi")
    with pytest.raises(ConfigError, match="outermost call"):
        await as_agent(outer).call("Hi", store=store)
    with pytest.raises(ConfigError, match="Pass str"):
        await as_agent(str).call("Hi", store=store, tags={"user": 7})
