"""A server that is named in code gets only the credentials that are given for it."""

import pytest

from loopwright import ConfigError, LLMAgent, ModelError
from loopwright.models import LiteLLMModel, OpenAIModel, litellm_setup
from tests.support.provider import KEY, Fault
from tests.support.provider_routes import ROUTES, route

pytestmark = pytest.mark.anyio

SECRET = "ambient-0123456789"
VARIABLES = """
    OPENAI_API_KEY OPENAI_ORG_ID OPENAI_ORGANIZATION OPENAI_PROJECT_ID ANTHROPIC_API_KEY
    ANTHROPIC_AUTH_TOKEN AZURE_API_KEY AZURE_OPENAI_API_KEY AZURE_AD_TOKEN AZURE_OPENAI_AD_TOKEN
    AWS_BEARER_TOKEN_BEDROCK AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN
    GEMINI_API_KEY GOOGLE_API_KEY MISTRAL_API_KEY GROQ_API_KEY CEREBRAS_API_KEY XAI_API_KEY
    DEEPSEEK_API_KEY OPENROUTER_API_KEY OLLAMA_API_KEY HOSTED_VLLM_API_KEY
"""


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def ambient(serve, monkeypatch):
    for name in VARIABLES.split():
        monkeypatch.setenv(name, SECRET)
    custom = f"Authorization: Bearer {SECRET}\nHelicone-Auth: Bearer {SECRET}-2"
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", custom)


@pytest.mark.parametrize("key", [None, KEY], ids=["no-key", "own-key"])
@pytest.mark.parametrize("way", ROUTES, ids=str)
async def test_nothing_of_the_environment_is_sent(serve, ambient, monkeypatch, way, key):
    litellm = litellm_setup.load()
    monkeypatch.setattr(litellm, "api_key", SECRET)
    monkeypatch.setattr(litellm, "organization", SECRET)
    monkeypatch.setattr(litellm, "headers", {"X-Gateway-Key": SECRET})
    fake = serve(way.vendor, ["Hi."])
    await LLMAgent(model=way.model(fake, api_key=key)).call("Hi")
    sent = str([fake.headers, fake.paths, fake.requests])
    assert SECRET not in sent
    assert key is None or key in sent


async def test_an_address_in_the_settings_is_named_in_code_too(serve, ambient):
    fake = serve("openai", ["Hi."])
    await LLMAgent(model="openai/gpt-4o", settings={"api_base": fake.url}).call("Hi")
    assert SECRET not in str(fake.headers)


async def test_aws_credentials_that_are_given_are_the_only_ones_sent(serve, ambient):
    fake = serve("bedrock", ["Hi."])
    settings = {"aws_access_key_id": "given-id", "aws_secret_access_key": "given-secret"}
    way = route("bedrock/us.anthropic.claude-sonnet-5-5")
    await LLMAgent(model=way.model(fake, api_key=None, settings=settings)).call("Hi")
    assert "given-id" in fake.headers[0]["authorization"]
    assert SECRET not in str(fake.headers)


async def test_googles_sign_in_is_refused_for_another_server(serve):
    fake = serve("gemini")
    model = LiteLLMModel("vertex_ai/gemini-3.8-flash", api_base=fake.url)
    with pytest.raises(ConfigError, match="vertex_credentials"):
        await LLMAgent(model=model).call("Hi")


async def test_a_server_that_the_environment_names_gets_what_it_holds(serve, ambient, monkeypatch):
    fake = serve("openai", lambda body: "Hi.")
    monkeypatch.setenv("OPENAI_BASE_URL", fake.url)
    monkeypatch.setenv("OPENAI_API_KEY", "replaced-by-the-custom-header")
    for model in "openai/gpt-4o", OpenAIModel("gpt-4o"), OpenAIModel("gpt-4o", api_key=KEY):
        await LLMAgent(model=model).call("Hi")
    assert [each["authorization"][7:] for each in fake.headers] == [SECRET, SECRET, KEY]
    for each in fake.headers:
        assert each["openai-organization"] == each["openai-project"] == SECRET
        assert each["helicone-auth"] == f"Bearer {SECRET}-2"


async def test_a_custom_header_that_the_server_quotes_stays_out_of_the_error(serve, monkeypatch):
    fake = serve("openai", [Fault(400, f"What is {SECRET}?")])
    monkeypatch.setenv("OPENAI_BASE_URL", fake.url)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gate: {SECRET}")
    with pytest.raises(ModelError, match=r"What is \[hidden\]"):
        await LLMAgent(model=OpenAIModel("gpt-4o", api_key=KEY)).call("Hi")


async def test_the_providers_usual_address_in_code_still_gets_its_key(serve, monkeypatch):
    fake = serve("groq", ["Hi."])
    monkeypatch.setenv("GROQ_API_BASE", fake.url)
    monkeypatch.setenv("GROQ_API_KEY", KEY)
    await LLMAgent(model=LiteLLMModel("groq/openai/gpt-oss-120b", api_base=fake.url)).call("Hi")
    assert KEY in fake.headers[0]["authorization"]
