"""Ways to drive a model agent, and to look at what it said."""

from loopwright import LLMAgent, ToolCall
from loopwright.models import ContextOverflowError
from loopwright.models.estimate import request_tokens
from loopwright.testing import ScriptedModel


def texts(messages):
    return [message.text for message in messages]


def results(result):
    """The tool results in an agent's conversation."""
    return [message for message in result.state.messages if message.role == "tool"]


def scripted(*replies, **options):
    return LLMAgent(model=ScriptedModel(list(replies)), **options)


def by_position(*replies, **options):
    """A model that picks its reply by the conversation, and so can take over a resumed run."""
    return ScriptedModel(
        lambda request: replies[sum(m.role == "assistant" for m in request.messages)], **options
    )


def recite(request):
    """A script that answers with all that the user has said in this conversation."""
    return " ".join(m.text for m in request.messages if m.role == "user")


def assert_valid(messages):
    """Each tool call is followed at once by its one result, and nothing else is a result."""
    owed = []
    assert messages[0].role == "user"
    for message in messages:
        if message.role == "tool":
            assert owed and message.call_id == owed.pop(0)
            assert message.text.strip()
        else:
            assert not owed
            owed = [call.id for call in message.tool_calls]
            assert all(owed) and len(set(owed)) == len(owed)
    assert not owed


def is_summary(request):
    return request.messages[0].text.startswith("<record>")


async def read_page(n: int):
    return f"page {n} " + "." * 400


def reader(pages, *, fits=None, **options):
    """A model that reads pages in turn, and overflows when sent more than `fits` tokens."""

    def script(request):
        if fits and request_tokens(request) > fits:
            return ContextOverflowError("Too long.")
        if is_summary(request):
            return "The gist."
        last = request.messages[-1]
        n = int(last.text.split()[1]) + 1 if last.role == "tool" else 0
        return ToolCall("read_page", {"n": n}, f"page_{n}") if n < pages else "Done."

    return ScriptedModel(script, **options)
