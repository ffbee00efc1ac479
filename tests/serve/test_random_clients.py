"""Two devices act at random on one thread, while they hang up and their server is killed."""

import asyncio
import json
import os
import random
import sys
from collections import Counter
from contextlib import suppress

import httpx
import pytest

from tests.support.front_ends import chat_server
from tests.support.serving import Chat, cancelled, resolved, user_says

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, a lease must first run out"),
]
SEEDS = range(int(os.environ.get("LOOPWRIGHT_TEST_SEEDS", 2)))
ACTIONS = ["send"] * 4 + ["answer"] * 3 + ["reload", "refresh", "stop", "drop", "regenerate"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


class User:
    """Keeps count of how often it has asked for each effect."""

    def __init__(self, url, seed):
        self.dice = random.Random(seed)
        self.devices = [Chat(url, thread=str(seed)) for _ in range(2)]
        self.interrupts = []
        self.asked, self.approved = Counter(), set()

    def request(self, number):
        """Return a request, from a device that has changed its page as it would."""
        chat, action = self.dice.choice(self.devices), self.dice.choice(ACTIONS)
        said = [index for index, each in enumerate(chat.messages) if each["role"] == "user"]
        if action == "send":
            text = f"{self.dice.choice(['pay', 'refund', 'say'])} {chat.thread}-{number}"
            self.asked[text] += 1
            chat.messages.append(user_says(text))
        elif action == "reload":
            chat.messages = []
        elif action == "stop":
            return chat.stop()
        elif action in ("drop", "regenerate") and said:
            chat.messages = chat.messages[: said[-1] + 1]
            if action == "regenerate":
                self.asked.update(chat.messages[-1]["content"].split("\n\n"))
                return chat.send(forwardedProps={"regenerate": True})
        elif action == "answer" and self.interrupts:
            return chat.resume(*map(self.entry, self.interrupts))
        return chat.send()

    def entry(self, interrupt):
        answer = self.dice.choice([True, True, False, None])
        if answer and interrupt["id"] != "waiting":
            self.approved.add(f"refund {interrupt['message'].split(chr(34))[3]}")
        return cancelled(interrupt) if answer is None else resolved(interrupt, {"approved": answer})


@pytest.mark.parametrize("on_disconnect", ["cancel", "continue"])
async def test_no_effect_repeats_no_thread_sticks_and_the_model_knows_the_chat(
    tmp_path, on_disconnect
):
    with chat_server(tmp_path, on_disconnect) as server:
        for seed in SEEDS:
            user = User(server.url, seed)
            for number in range(25):
                await act(user, server, number)
            effects = Counter(each for each in server.effects if f" {seed}-" in each)
            assert not effects - user.asked, seed
            assert {each for each in effects if each.startswith("refund")} <= user.approved, seed
            await check_recap(Chat(server.url, thread=str(seed)))
        assert server.effects


async def act(user, server, number):
    request = asyncio.create_task(user.request(number))
    mishap = user.dice.choice([None, None, None, "hang up", "kill"])
    delay = user.dice.uniform(0, 0.15)
    await asyncio.wait([request], timeout=delay if mishap else 30)
    assert mishap or request.done()
    if mishap == "kill":
        server.kill()
    request.cancel()
    with suppress(asyncio.CancelledError, httpx.TransportError):
        reply = await request
        assert reply.status in (200, 409) and "log has it" not in reply.raw, reply.raw
        user.interrupts = reply.interrupts
    if mishap == "kill":  # wait until the next one serves
        await Chat(server.url, thread="other").look()


async def check_recap(chat):
    interrupts = (await chat.look()).interrupts
    reply = await chat.say("recap", resume=list(map(cancelled, interrupts)))
    assert reply.outcome == "success" and reply.code is None, reply.raw
    *shown, recap = chat.said
    known = iter(json.loads(recap))
    for text in shown:  # in the same order
        assert text == "The call failed." or text in known, (text, shown, recap)
