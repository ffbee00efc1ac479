"""A provider that repeats the last message, in a process of its own so that it is not timed."""

import json
import sys

from tests.support.provider import Provider


def echo(body: dict) -> str:
    if "contents" in body:  # Gemini
        return body["contents"][-1]["parts"][-1]["text"]
    content = body["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


if __name__ == "__main__":
    with Provider(echo, keep=False) as provider:
        for _ in sys.stdin:
            print(json.dumps(provider.url), flush=True)
