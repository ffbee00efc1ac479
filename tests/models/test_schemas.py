"""Schemas reach each provider in a form that it takes and, where it can, enforces."""

import json
from enum import StrEnum

import pytest
from pydantic import BaseModel, Field

from loopwright import LLMAgent, Message
from loopwright.models import Request, ToolSpec
from tests.support.provider import Fault
from tests.support.provider_routes import route

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


class Size(StrEnum):
    SMALL = "small"


class District(BaseModel):
    name: str


class City(BaseModel):
    size: Size = Field(description="By population.")
    districts: list[District]
    motto: str | None = None


class WithDefault(BaseModel):
    country: str = "Norway"


class WithDict(BaseModel):
    counts: dict[str, int]


CITY = '{"size": "small", "districts": [{"name": "Frogner"}], "motto": null}'


def format_of(body):
    return body["text"]["format"] if "input" in body else body["response_format"]["json_schema"]


@pytest.mark.parametrize(
    "name",
    [
        "openai:gpt-4o",
        "openai/gpt-4o",
        "openai/responses/gpt-5.6",
        "groq:openai/gpt-oss-120b",
        "cerebras:gpt-oss-120b",
        "mistral:magistral-medium-latest",
    ],
)
async def test_an_output_schema_is_strict(serve, name):
    way = route(name)
    fake = serve(way.vendor, [CITY])
    result = await LLMAgent(model=way.model(fake), output_type=City).call("Which?")
    assert result.output.motto is None
    format = format_of(fake.requests[0])
    assert format["strict"] is True
    assert format["schema"]["required"] == ["size", "districts", "motto"]
    assert "By population." in json.dumps(format)


@pytest.mark.parametrize(("kind", "reply"), [(WithDefault, "{}"), (WithDict, '{"counts": {}}')])
async def test_a_schema_that_strictness_would_change_is_sent_as_it_is(serve, kind, reply):
    fake = serve("openai", [reply])
    await LLMAgent(model=route("openai:gpt-4o").model(fake), output_type=kind).call("Which?")
    assert "strict" not in format_of(fake.requests[0])


async def test_a_model_without_strict_mode_is_asked_again_without_it(serve):
    refusal = Fault(400, "strict mode is not supported by this model")
    fake = serve("groq", lambda body: refusal if format_of(body).get("strict") else CITY)
    agent = LLMAgent(model=route("groq:openai/gpt-oss-120b").model(fake), output_type=City)
    assert (await agent.call("Which?")).output.size is Size.SMALL
    assert fake.count == 2


NUMBER = {"type": "number"}
EITHER = [{"properties": {"city": {"type": "string"}}}, {"$ref": "#/$defs/Point"}]
PARAMETERS = {
    "no-items": {"type": "object", "properties": {"lat": {"type": "array"}}},
    "old-tuple": {"type": "object", "properties": {"lat": {"type": "array", "items": [NUMBER]}}},
    "root-union": {"anyOf": EITHER, "$defs": {"Point": {"properties": {"lat": NUMBER}}}},
}


@pytest.mark.parametrize("kind", PARAMETERS)
@pytest.mark.parametrize("name", ["openai:gpt-4o", "openai/gpt-4o"])
async def test_a_tool_that_openai_would_refuse_is_reshaped(serve, name, kind):
    fake = serve("openai", ["Hi."])
    request = Request([Message.user("Hi")], tools=[ToolSpec("find", "Find.", PARAMETERS[kind])])
    await route(name).model(fake).complete(request)
    tool = fake.requests[0]["tools"][0]["function"]
    assert "lat" in tool["parameters"]["properties"]
    assert kind == "no-items" or json.dumps(PARAMETERS[kind]) in tool["description"]


async def test_bedrock_gets_a_description_for_a_tool_that_has_none(serve):
    def add(a: int) -> int:
        return a

    fake = serve("bedrock", ["Hi."])
    model = route("bedrock/us.anthropic.claude-sonnet-5-5").model(fake)
    await LLMAgent(model=model, tools=[add]).call("Hi")
    assert fake.requests[0]["toolConfig"]["tools"][0]["toolSpec"]["description"] == "add"
