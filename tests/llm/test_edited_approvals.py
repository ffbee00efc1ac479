import pytest

from loopwright import (
    Allow,
    AnswerError,
    ConfigError,
    Deny,
    LLMAgent,
    Paused,
    StoppedByPermission,
    ToolReturned,
    allow_only,
    ask_first,
    tool,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import tool_call
from tests.support.conversations import assert_valid, by_position, results, scripted, texts

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]

EDITABLE = ask_first("pay", editable=True)
TOLD = 'Paid.\n[A person changed the arguments of this call to {"amount": 30, "to": "bob"}.]'


@pytest.fixture
def paid():
    return []


@pytest.fixture
def payer(paid):
    @tool(at_most_once=True)
    async def pay(amount: int, to: str = "ada"):
        paid.append((amount, to))
        return "Paid."

    def build(*permissions):
        model = by_position(tool_call("pay", amount=80, to="bob"), "Done.")
        return LLMAgent(name="clerk", model=model, tools=[pay], permissions=permissions)

    return build


@pytest.fixture
async def store(empty_store_file):
    async with SQLiteStore(empty_store_file) as opened:
        yield opened


@pytest.fixture(params=["human", "resume"])
def answering(request, store):
    """Run an agent, giving these answers in turn."""

    async def run(agent, *answers, **options):
        left = list(answers)
        if request.param == "human":
            result = await agent.call("Go.", human=lambda _: left.pop(0), **options)
        else:
            given = {}
            while True:
                try:
                    result = await agent.call(
                        "Go.", store=store, run_id="r", answers=given, **options
                    )
                    break
                except Paused as pause:
                    given = {pause.questions[0].id: left.pop(0)}
            replay = await agent.resume("r", store=store)
            assert replay.state.messages == result.state.messages
        assert not left
        assert_valid(result.state.messages)
        return result

    return run


@pytest.mark.parametrize(
    ("answer", "ran", "told"),
    [
        (True, [(80, "bob")], "Paid."),
        (Allow(), [(80, "bob")], "Paid."),
        (Allow(args={"amount": 80}), [(80, "bob")], "Paid."),
        (Allow(args={"amount": 30}), [(30, "bob")], TOLD),
        ({"args": {"amount": "30"}}, [(30, "bob")], TOLD),
        (False, [], "Not allowed: A person declined this call."),
        (Deny("No receipt."), [], "Not allowed: No receipt."),
        ({"reason": "No receipt."}, [], "Not allowed: No receipt."),
    ],
)
async def test_what_was_approved_runs_and_the_model_is_told(
    payer, paid, answering, answer, ran, told
):
    events = []
    result = await answering(payer(EDITABLE), answer, on_event=events.append)
    assert (paid, texts(results(result)), result.steps[0].output) == (ran, [told], told)
    assert [event.text for event in events if isinstance(event, ToolReturned)] == [told]


async def test_a_person_can_stop_the_agent(payer, answering):
    result = await answering(payer(EDITABLE), Deny("Fraud.", stop=True))
    assert isinstance(result.stopped, StoppedByPermission) and not result.completed


async def test_an_edit_is_judged_by_the_other_permissions(payer, paid, answering):
    def cap(call):
        return Deny("Too much.") if call.args["amount"] > 100 else None

    result = await answering(payer(cap, EDITABLE), Allow(args={"amount": 500}))
    [told] = texts(results(result))
    assert paid == [] and told.startswith("Not allowed: Too much.") and '"amount": 500' in told


@pytest.mark.parametrize("second", [True, False])
async def test_an_edit_can_raise_another_permissions_question(payer, paid, answering, second):
    large = ask_first("pay", when=lambda call: call.args["amount"] > 100)
    await answering(payer(EDITABLE, large), Allow(args={"amount": 500}), second)
    assert paid == [(500, "bob")] * second


@pytest.mark.parametrize(
    "wrong",
    [Allow(args={"amount": "lots"}), {"args": {"sum": 3}}, {"amount": 30}, {"args": 3}, "no", 1],
)
@pytest.mark.either_loop
async def test_a_wrong_edit_leaves_the_question_open(payer, paid, store, wrong):
    agent = payer(EDITABLE)
    with pytest.raises(Paused) as paused:
        await agent.call("Go.", store=store, run_id="r")
    [question] = paused.value.questions
    with pytest.raises(AnswerError, match=r"(?i)args|arguments"):
        await agent.resume("r", store=store, answers={question.id: wrong})
    assert (paid, (await store.run("r")).status) == ([], "paused")
    await agent.resume("r", store=store, answers={question.id: Allow(args={"amount": 30})})
    assert paid == [(30, "bob")]


async def test_a_human_is_told_of_a_wrong_edit_and_asked_again_but_not_for_ever(payer, paid):
    asked = []

    def human(question):
        asked.append(question.text)
        return Allow(args={"amount": "lots"})

    with pytest.raises(AnswerError, match="does not fit 'pay'"):
        await payer(EDITABLE).call("Go.", human=human)
    assert paid == [] and ["does not fit" in text for text in asked] == [False, True, True]


@pytest.mark.parametrize("permissions", [[ask_first("pay")], [ask_first("*"), EDITABLE]])
async def test_a_call_is_editable_only_if_all_who_ask_say_so(payer, paid, permissions):
    with pytest.raises(AnswerError, match="bool"):
        await payer(*permissions).call("Go.", human=lambda _: Allow(args={"amount": 30}))
    assert paid == []


async def test_a_permission_cannot_edit(payer, paid):
    with pytest.raises(ConfigError, match="Only a person edits"):
        await payer(lambda call: Allow(args={"amount": 1})).call("Go.")
    assert paid == []


async def test_allow_only_denies_every_other_tool_at_any_depth():
    def read_file():
        return "text"

    def write_file():
        raise AssertionError

    calls = [tool_call("read_file"), tool_call("write_file")]
    inner = scripted(calls, "Done.", name="read_up", tools=[read_file, write_file])
    outer = scripted(
        tool_call("read_up", message="Go."),
        "Done.",
        tools=[inner],
        permissions=[allow_only("read_*")],
    )
    result = await outer.call("Go.")
    assert texts(results(result.steps[0].steps[0])) == [
        "text",
        "Not allowed: Only these tools may be used: read_*.",
    ]


@pytest.mark.parametrize("patterns", [(), (["read"],), ("read, write",)])
def test_allow_only_refuses_patterns_that_match_nothing(patterns):
    with pytest.raises(ConfigError, match="pattern"):
        allow_only(*patterns)
