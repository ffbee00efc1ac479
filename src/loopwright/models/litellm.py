"""Every provider, through litellm."""

from __future__ import annotations

from .base import ModelBase
from .protocol import Reply, Request


class LiteLLMModel(ModelBase):
    """A model of any provider, by its litellm name."""

    async def complete(self, request: Request) -> Reply:
        raise NotImplementedError
