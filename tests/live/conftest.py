import os

import pytest

from loopwright.models import LiteLLMModel, OpenAIModel


@pytest.fixture
def url():
    return os.environ.get("LOOPWRIGHT_LIVE_URL") or pytest.fail("Run these with `make test-live`.")


@pytest.fixture(params=["openai", "litellm"])
def model(request, url):
    options = {"price": (1, 2), "settings": {"temperature": 0, "max_tokens": 300}}
    if request.param == "openai":
        return OpenAIModel("smollm2", base_url=url, **options)
    return LiteLLMModel("openai/smollm2", api_base=url, api_key="none", **options)
