"""A mark for a test that is async only because the API is, and whose path others try on trio."""

import pytest

one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])
