"""A provider that repeats the last message, in a process of its own so that it is not timed."""

import json
import sys

from tests.support.provider import Provider

if __name__ == "__main__":
    with Provider(lambda body: body["messages"][-1]["content"], keep=False) as provider:
        for _ in sys.stdin:
            print(json.dumps(provider.url), flush=True)
