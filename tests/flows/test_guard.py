import pickle
from dataclasses import dataclass

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from loopwright import (
    Allow,
    BestOf,
    ConfigError,
    CycleFlow,
    Deny,
    Graph,
    Guard,
    HandoffFlow,
    InvalidOutputError,
    LLMAgent,
    Memory,
    Message,
    Paused,
    Retry,
    State,
    StoppedByGuard,
    StoreError,
    TextDelta,
    Tracing,
    Verdict,
    as_agent,
    ask,
    ask_first,
    current_call,
    draw,
    node,
    partial_result,
    read_result,
    report,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, ScriptedReply, tool_call
from tests.support.conversations import (
    assert_valid,
    by_position,
    is_summary,
    read_page,
    reader,
    recite,
    scripted,
    texts,
)
from tests.support.journals import Dying

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]

CARD = "4111-1111"
SAID = f"It is {CARD}."
NO_REPLY = "A guardrail withheld the reply, so the user has not seen it."


def stop(value):
    return Deny("No cards.") if CARD in str(value) else None


def mask(value):
    return str(value).replace(CARD, "####") if CARD in str(value) else None


def crash(value):
    raise ZeroDivisionError


async def look():
    await current_call().emit(CARD)
    return "Looked."


def teller(name="teller", **options):
    def reply(request):
        if request.messages[-1].role == "tool":
            return ScriptedReply(SAID, reasoning=CARD)
        return ScriptedReply(f"Is it {CARD}?", tool_calls=[tool_call("look")], reasoning=CARD)

    return LLMAgent(name=name, model=ScriptedModel(reply), tools=[look], **options)


def cycle():
    critic = LLMAgent(name="critic", model=ScriptedModel(lambda _: f"Keep {CARD}."))
    return CycleFlow([teller()], observer=critic, cycles=2)


def sequence():
    return teller("first") >> teller()


def flaky():
    async def first_fails(text):
        if "attempt 1" in current_call().path:
            raise ValueError(text)
        return text

    return Retry(teller() >> first_fails, wait=0)


def handing_in():
    def submit(text: str, state: State):
        state.finish(text)
        return "Looked."

    return LLMAgent(
        name="teller", model=by_position(tool_call("submit", text=SAID)), tools=[submit]
    )


def handoff():
    front = ScriptedReply(CARD, tool_calls=[tool_call("transfer_to_back")])
    back = LLMAgent(name="back", model=by_position(0, tool_call("look"), SAID), tools=[look])
    return HandoffFlow([LLMAgent(name="front", model=by_position(front)), back], name="teller")


def guarded():
    return Guard(teller(), output=[lambda _: None])


@dataclass
class Account:
    card: str


def typed():
    model = by_position(tool_call("look"), f"Not JSON: {CARD}", Account(CARD))
    return LLMAgent(name="teller", model=model, tools=[look], output_type=Account)


@pytest.fixture
async def store(empty_store_file):
    async with SQLiteStore(empty_store_file) as opened:
        yield opened


class Witness:
    """Runs a flow, and gathers all that anyone but the flow can see of it."""

    def __init__(self, store, folder):
        self.store, self.folder, self.memory = store, folder, store.memory("user")
        self.events, self.seen = [], []

    def hear(self, event):
        self.events.append(event)
        self.seen += [event.to_json(), repr(event)]

    async def run(self, flow, message="Which card?", **options):
        spans, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(spans))
        listeners = [self.hear, Tracing(provider, contents=True)]
        options |= {"store": self.store, "run_id": "r", "memory": self.memory}
        try:
            result = await flow.call(message, on_event=listeners, **options)
        except Exception as error:
            result = partial_result(error)
        self.seen += [span.to_json() for span in spans.get_finished_spans()]
        for each in (result, await read_result("r", store=self.store)):
            report(each, self.folder / "report.html")
            self.seen.append((self.folder / "report.html").read_text(encoding="utf-8"))
            self.walk(each)
        await self.look_at_memory()
        return result

    def walk(self, result):
        state = result.state and pickle.dumps(result.state.messages)
        self.seen.append(repr((result, result.feedback, result.history, state)))
        for step in result.steps:
            self.walk(step)

    async def look_at_memory(self):
        self.transcript = [entry.message for entry in await self.memory.transcript()]
        self.seen += [self.memory.to_json(), repr(pickle.dumps(self.transcript))]

    @property
    def leaks(self):
        return [text[: text.index(CARD) + 40][-200:] for text in self.seen if CARD in text]


@pytest.fixture
def witness(store, tmp_path):
    return Witness(store, tmp_path)


@pytest.mark.parametrize("check", [stop, mask, crash])
@pytest.mark.parametrize(
    "build", [teller, cycle, sequence, flaky, handing_in, handoff, guarded, typed]
)
async def test_text_that_did_not_pass_is_nowhere_and_the_tool_turns_are_kept(witness, build, check):
    flow = Guard(build(), output=[check])
    for _ in ("the run", "its replay"):
        result = await witness.run(flow)
        assert witness.leaks == []
        conversation = witness.memory["teller"]
        assert "Looked." in texts(conversation) and conversation[0].role in ("user", "notice")
        assert_valid([Message.user("A notice may stand for this."), *conversation[1:]])
        if check is mask:
            assert "####" in result.output and result.completed == (build is not cycle)
            assert build is handing_in or conversation[-1].text == result.output
        else:
            assert (result.output, result.completed) == (None, False)
            assert result.stopped == (StoppedByGuard("No cards.") if check is stop else None)
    deltas = [event.text for event in witness.events if isinstance(event, TextDelta)]
    assert deltas == ([result.output] if check is mask else [])


async def test_without_a_guard_the_witness_sees_the_text_everywhere(witness):
    await witness.run(teller())
    assert len(witness.leaks) > 10


@pytest.mark.parametrize("check", [stop, mask, crash])
async def test_a_message_that_did_not_pass_is_nowhere(witness, check):
    agent = LLMAgent(name="teller", model=(model := ScriptedModel(recite)))
    result = await witness.run(Guard(agent, input=[check]), SAID)
    assert witness.leaks == []
    assert result.output == ("It is ####." if check is mask else None)
    assert len(model.requests) == len(witness.transcript) / 2 == (check is mask)


async def test_a_live_and_a_paused_run_show_their_tool_turns_and_no_text(witness):
    async def review(text):
        await witness.look_at_memory()
        assert texts(witness.transcript)[:3] == ["Which card?", "", "Looked."]
        return None if await ask("Send it?", bool) else Deny("No.")

    flow, answers = Guard(teller(permissions=[ask_first("look")]), output=[review]), {}
    for answer in (True, False):
        paused = (await witness.run(flow, answers=answers)).error
        assert isinstance(paused, Paused) and witness.leaks == []
        answers = {paused.questions[0].id: answer}
    assert (await witness.run(flow, answers=answers)).stopped == StoppedByGuard("No.")
    assert texts(witness.transcript) == ["Which card?", "", "Looked.", NO_REPLY]
    assert witness.leaks == []


async def test_an_abort_leaves_no_unchecked_draft():
    reached, memory = anyio.Event(), Memory()

    async def hang(_):
        reached.set()
        await anyio.sleep_forever()

    async with Guard(teller() >> hang, output=[mask]).start("Go.", memory=memory) as run:
        await reached.wait()
        run.abort()
        result = await run.result()
    assert (result.output, texts(memory["teller"])) == (None, ["Go.", "", "Looked."])


async def test_a_chat_goes_on_from_the_replies_that_passed():
    agent = scripted("Hello.", SAID, "Bye.", name="teller")
    flow, memory = Guard(str.strip >> agent >> str.upper, output=[stop]), Memory()
    for message in (" a ", " b ", " c "):
        await flow.call(message, memory=memory)
    assert texts(memory["teller"]) == ["a", "HELLO.", "b", NO_REPLY, "c", "BYE."]


@pytest.mark.parametrize("how", ["own", "option"])
async def test_other_memories_beneath_it_are_guarded_too(how):
    memory = Memory()

    async def chat(message):
        return await teller().call(message, memory=memory)

    await Guard(teller(memory=memory) if how == "own" else chat, output=[mask]).call("Go.")
    assert texts(memory["teller"]) == ["Go.", "", "Looked.", "It is ####."]


async def test_compaction_goes_on_beneath_it_and_reads_no_unchecked_text():
    pages = reader(8, context_window=600)

    async def chatty(request):
        said = (await pages.complete(request)).message
        return ScriptedReply(CARD, tool_calls=said.tool_calls) if said.tool_calls else said.text

    model, memory = ScriptedModel(chatty, context_window=600), Memory()
    agent = LLMAgent(name="teller", model=model, tools=[read_page])
    await Guard(agent, output=[stop]).call("Read.", memory=memory)
    summaries = list(filter(is_summary, model.requests))
    assert summaries and CARD not in repr(summaries) + memory.to_json()
    assert "The gist." in memory["teller"][1].text and len(memory["teller"]) < 18


async def test_an_invalid_reply_is_not_quoted_in_the_error():
    with pytest.raises(InvalidOutputError) as caught:
        await Guard(scripted(*[SAID] * 3, output_type=int), output=[stop]).call("Go.")
    assert CARD not in str(caught.value)


async def test_a_message_that_is_sent_to_the_run_is_checked(witness):
    async def twice(text):
        return mask(text) if "mask" in text else stop(text)

    agent = LLMAgent(name="teller", model=(model := ScriptedModel(recite)))
    flow = Guard(agent, input=[twice])
    stored = {"store": witness.store, "run_id": "r", "memory": witness.memory}
    async with flow.start("Hi.", on_event=witness.hear, **stored) as run:
        run.send(f"mask {CARD}")
        run.send(f"stop {CARD}")
        first = await run.result()
    for result in (first, await witness.run(flow, "Hi.")):
        assert (result.output, result.completed, witness.leaks) == ("Hi. mask ####", True, [])
    assert "guardrail stopped" in model.requests[-1].messages[-1].text


async def test_checks_run_in_order_and_the_first_denial_ends_them():
    flow = Guard(str.upper, input=[lambda text: text + "a", lambda _: Allow()], output=str.swapcase)
    assert (await flow.call("X")).output == "xa"
    assert not (await Guard(str, output=[stop, crash]).call(CARD)).completed


@pytest.mark.parametrize(
    ("output_type", "reply", "passes"),
    [
        (Deny | None, "null", True),
        (Deny | None, {"reason": "Rude."}, False),
        (Verdict, {"done": True}, True),
        (Verdict, {"done": False, "feedback": "It says hello."}, False),
    ],
)
async def test_a_model_is_a_check_and_keeps_no_conversation(witness, output_type, reply, passes):
    judge = scripted(reply, name="judge", output_type=output_type)
    result = await witness.run(Guard(str.upper, output=[judge]), "hello")
    assert (result.error, result.output) == (None, "HELLO" if passes else None)
    assert (result.usage.requests, witness.transcript) == (1, [])


@pytest.mark.parametrize("wrap", [lambda check: check, Retry, lambda check: as_agent(str) >> check])
def test_a_model_that_checks_in_text_is_refused_when_the_guard_is_built(wrap):
    with pytest.raises(ConfigError, match="output_type=Verdict"):
        Guard(str, input=[wrap(scripted("UNSAFE", name="moderator"))])


async def test_a_models_opinion_never_takes_the_place_of_what_it_checked():
    typed = scripted({"value": ["unsafe"]}, name="typed", output_type=list[str])
    model = ScriptedModel(lambda _: "UNSAFE")
    untyped = LLMAgent(name="untyped", model=model)

    async def rewrite(text):
        return (await untyped.call(text)).output

    for check in (typed, lambda text: untyped.call(text)):
        with pytest.raises(ConfigError, match="could be its opinion"):
            await Guard(crash, input=[check]).call("bad words")
    assert (await Guard(str.lower, input=[rewrite]).call("bad words")).output == "unsafe"


async def test_a_check_that_is_cut_short_lets_nothing_through():
    judge = CycleFlow([lambda _: None], until=lambda _: False, cycles=2)
    assert "did not finish" in (await Guard(str, output=[judge]).call("a")).stopped.reason


async def test_a_sequence_and_a_cycle_end_where_a_guard_stops():
    result = await (Guard(str, output=[stop]) >> crash).call(CARD)
    assert (result.stopped, result.completed) == (StoppedByGuard("No cards."), False)
    writer = Guard(scripted("Fine.", SAID), output=[stop])
    result = await CycleFlow([writer], observer=str.upper, cycles=5).call("Go.")
    assert (result.output, result.completed, result.cycles) == ("Fine.", False, 1)
    assert result.stopped == StoppedByGuard("No cards.")


@pytest.mark.parametrize("beside", [[], [node(str.upper, input_name="q", output_name="loud")]])
async def test_a_graph_runs_nothing_on_account_of_a_node_that_was_stopped(beside):
    write = node(Guard(str, output=[stop]), input_name="q", output_name="value")
    graph = Graph([write, node(crash, output_name="sent"), *beside], output="sent")
    result = await graph.call({"q": CARD})
    assert (result.output, result.stopped) == (None, StoppedByGuard("No cards."))
    assert (result.completed, len(result.steps)) == (False, 1 + len(beside))


async def test_the_reply_that_passed_stands_where_the_output_came_from():
    def first_is_best(draft):
        return Verdict(False, "Again.", score=-len(draft))

    writer = scripted(SAID, "A longer draft, by far.", name="teller")
    looped = CycleFlow([writer], observer=first_is_best, cycles=2, returns="best")
    for flow, tools in [(looped, []), (BestOf(teller(), 2, judge=len), ["", "Looked."])]:
        await Guard(flow, output=[mask]).call("Go.", memory=(memory := Memory()))
        assert texts(memory["teller"]) == ["Go.", *tools, "It is ####."]


async def test_the_tools_that_ran_are_known_after_an_attempt_that_failed():
    with pytest.raises(ZeroDivisionError):
        await Retry(Guard(teller(), output=[crash]), 1).call("Go.", memory=(memory := Memory()))
    assert texts(memory["teller"]) == ["Go.", "", "Looked."]


async def test_a_crash_at_any_write_leaks_nothing_and_a_resume_has_the_same_conversation(witness):
    flow, whole = Guard(handoff(), input=[mask], output=[mask]), None
    for writes in [100, *range(1, 100)]:
        run = {"run_id": f"r{writes}", "memory": witness.store.memory(f"m{writes}")}
        witness.memory = run["memory"]
        try:
            await flow.call(SAID, store=Dying(witness.store, writes), **run)
        except StoreError:
            await witness.look_at_memory()
            await flow.call(SAID, store=Dying(witness.store, 100), **run)
        else:
            if whole:
                break
        await witness.look_at_memory()
        whole = whole or texts(witness.transcript)
        assert (texts(witness.transcript), witness.leaks) == (whole, [])
    assert 5 < writes < 99 and whole[0] == whole[-1] == "It is ####."


async def test_with_only_input_checks_the_reply_streams():
    events = []
    await Guard(scripted("One two."), input=[stop]).call("Go.", on_event=events.append)
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["One", " two."]


async def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="needs a check"):
        Guard(str)
    with pytest.raises(ConfigError, match="Return None to pass"):
        await Guard(str, output=[lambda text: CARD not in text]).call(CARD)


def test_it_is_drawn_in_order():
    diagram = draw(Guard(teller(), input=[mask], output=[stop]))
    assert diagram.count("-->") >= 2 and "mask" in diagram and "stop" in diagram


async def test_a_run_of_its_own_beneath_it_leaves_no_unchecked_text_in_a_memory(tmp_path):
    agent = LLMAgent(name="inner", model=ScriptedModel([SAID]))
    with SQLiteStore(tmp_path / "nested.db") as store:
        memory = store.memory("user")

        async def nested(message):
            return await agent.call(message, memory=memory, store=store, run_id="inner")

        await Guard(nested, output=[mask]).call("Which card?")
        said = [entry.message.text for entry in await memory.transcript()]
    assert said == ["Which card?", "It is ####."]


async def test_a_check_that_returns_a_dict_like_a_verdict_is_refused():
    given = []
    with pytest.raises(ConfigError, match="would replace what it checked"):
        await Guard(given.append, input=[lambda text: {"approved": False}]).call("bad words")
    assert given == []
    redacting = Guard(str, input=[lambda order: order | {"card": "*"}])
    assert "4111" not in (await redacting.call({"approved": True, "card": "4111"})).output
