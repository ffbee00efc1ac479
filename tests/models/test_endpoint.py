"""What `OpenAIModel` puts round a request's body, and what a program has to import for it."""

import subprocess
import sys

import pytest

from loopwright import ConfigError, LLMAgent, ModelError
from loopwright.models import OpenAIModel
from tests.support.provider import KEY, Fault, Provider


@pytest.mark.anyio
async def test_a_requests_own_headers_do_not_stay():
    with Provider() as fake:
        model = fake.model()
        settings = {"extra_headers": {"authorization": "Other key", "X-Tenant": "acme"}}
        await LLMAgent(model=model, settings=settings).call("Hi")
        await LLMAgent(model=model).call("Hi")
    first, second = fake.headers
    assert (first["authorization"], first["x-tenant"]) == ("Other key", "acme")
    assert second["authorization"] == f"Bearer {KEY}"
    assert second["content-type"] == "application/json"
    assert "x-tenant" not in second


@pytest.mark.anyio
@pytest.mark.parametrize("body", ['{"detail": "top_k is odd"}', "top_k is odd"])
async def test_a_refusal_with_no_message_field_is_quoted(body):
    with Provider([Fault(422, raw=body)]) as fake, pytest.raises(ModelError, match="top_k is odd"):
        await LLMAgent(model=fake.model()).call("Hi")


def test_a_model_agent_imports_no_adapter_and_no_graph():
    program = "import sys; from loopwright import LLMAgent; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    unused = "models.openai models.litellm models.profiles models.caching llm.mcp llm.handoff graph"
    assert "loopwright.llm.agent" in loaded
    assert not {f"loopwright.{name}" for name in unused.split()}.intersection(loaded)


def test_a_port_that_is_no_number_is_refused_at_once():
    with pytest.raises(ConfigError, match="port must be a number"):
        OpenAIModel("m", base_url="http://localhost:PORT/v1")
