"""Random nestings of every kind of flow, and a reference interpreter that says what they give."""

import random
import re
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count

import anyio

from loopwright import (
    END,
    BestOf,
    BranchFlow,
    BroadcastFlow,
    CycleFlow,
    Escalate,
    Fallback,
    Graph,
    Guard,
    HandoffFlow,
    LLMAgent,
    MapFlow,
    Panel,
    Race,
    Retry,
    SequentialFlow,
    Throttle,
    Timeout,
    Usage,
    Verdict,
    as_agent,
    ask,
    current_call,
    current_cycle,
    node,
    route,
)
from loopwright.testing import ScriptedModel, ScriptedReply, tool_call

LEAVES = ["step", "step", "thread", "once", "flaky", "failing", "model", "model", "ask"]
ARITY = {
    **dict.fromkeys(["cycle", "map", "retry", "timeout", "throttle", "hooked", "tool"], 1),
    **dict.fromkeys(["guard", "handoff"], 1),
    **dict.fromkeys(["sequence", "observed", "broadcast", "collect", "branch", "fallback"], 2),
    **dict.fromkeys(["expired", "catch", "gather", "graph"], 2),
    **dict.fromkeys(["race", "panel", "gate", "best", "escalate"], 2),
}


class Boom(Exception):
    pass


@dataclass(frozen=True)
class Shape:
    kind: str
    name: str
    parts: tuple = ()


def random_shape(seed, leaves=LEAVES, arity=ARITY):
    chance, numbers = random.Random(seed), count()

    def grow(depth):
        kind = chance.choice(leaves if chance.random() < depth / 4 else list(arity))
        parts = tuple(grow(depth + 1) for _ in range(arity.get(kind, 0)))
        return Shape(kind, f"{kind}{next(numbers)}", parts)

    return grow(0)


def mix(*texts):
    return f"{zlib.crc32(repr(texts).encode()):08x}"


def is_even(text):
    return int(mix(text), 16) % 2 == 0


class Reference:
    """What a shape means. `said` counts each model agent's turns in its conversation."""

    def __init__(self, shape, message, attempt=0):
        self.requests = 0
        self.races = False  # whether some work is cut off at a point that depends on timing
        self.output = self.tried(shape, message, {}, attempt)

    def tried(self, shape, text, said, attempt):
        fork = dict(said)
        try:
            output = self.run(shape, text, fork, attempt)
        except Boom:
            return "Boom: boom"
        said.update(fork)
        return output

    def run(self, shape, text, said, attempt):
        kind, name, (a, b, *_) = shape.kind, shape.name, (*shape.parts, None, None)
        run = partial(self.run, said=said, attempt=attempt)
        match kind:
            case "failing" | "flaky" if is_even(text) if kind == "failing" else attempt == 1:
                raise Boom
            case "model" | "tool":
                self.requests += 1
                if kind == "tool":
                    text = self.run(a, text, {}, attempt)
                    self.requests += 1
                said[name] = said.get(name, 0) + 1
                return mix(name, text, said[name])
            case "handoff":
                self.requests += 1 + (name not in said)  # only its first call needs the handoff
                text = self.run(a, text, {}, attempt)
                self.requests += 1
                said[name] = said.get(name, 0) + 1
                return mix(name, text, said[name])
            case "guard":
                return mix("out", self.run(a, mix("in", text), {}, attempt))
            case "sequence":
                return run(b, run(a, text))
            case "cycle":
                return run(a, run(a, text))
            case "observed":
                draft = run(a, run(b, run(a, text)))
                run(b, draft)
                return draft
            case "broadcast":
                return self.all_or_none(self.tried(x, text, said, attempt) for x in (a, b))
            case "map":
                return self.all_or_none(self.tried(a, text + x, {}, attempt) for x in "xyz")
            case "collect" | "gather":
                attempt = attempt if kind == "collect" else 1
                return mix([self.tried(x, text, said, attempt) for x in (a, b)])
            case "branch":
                return run(a if is_even(text) else b, text)
            case "retry" | "fallback":
                for number, part in enumerate((a, b or a), 1):
                    if (output := self.tried(part, text, said, number)) != "Boom: boom":
                        return output
                raise Boom
            case "timeout" | "throttle":
                return run(a, text)
            case "expired":
                self.races = True
                return self.run(b, text, said, 2)
            case "hooked":
                return mix("after", run(a, mix("before", text)))
            case "catch":
                return run(b, mix(self.tried(a, text, said, 1)))
            case "graph":
                for _ in range(2):
                    text = self.all_or_none(self.tried(x, text, said, attempt) for x in (a, b))
                return text
            case "race":
                self.races = True
                return run(b, text)
            case "panel":
                return self.all_or_none(self.tried(x, text, said, attempt) for x in (a, b))
            case "gate":
                first = run(a, text)
                return mix([first, run(b, text)] if is_even(first) else [first])
            case "best":  # the candidates are alike, so the first wins
                both = Shape("judged", name, shape.parts)
                self.tried(both, text, dict(said), attempt)
                return run(both, text)
            case "judged":
                run(b, draft := run(a, text))
                return draft
            case "escalate":
                return run(b, run(a, run(a, text)))
        return mix(name, text)

    def all_or_none(self, outputs):
        if "Boom: boom" in (outputs := list(outputs)):
            self.races = True
            raise Boom
        return mix(outputs)


class World:
    """Builds a shape's flow, and watches the effects that it has."""

    concurrency = 2  # of a map

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.effects = self.at_work = self.requests = self.replies = 0
        self.finished = set()
        self.repeated = []
        self.trap = None  # from this effect on, they hang
        self.trapped = anyio.Event()
        self.model = ScriptedModel(self.reply, price=(1, 1))

    @staticmethod
    def human(question):
        return mix(question.data, question.text)

    @staticmethod
    def place():
        return current_call().path, current_call().key

    @contextmanager
    def effect(self):
        self.effects += 1
        self.at_work += 1
        if self.place() in self.finished:
            self.repeated.append(self.place())
        try:
            yield
        finally:
            self.at_work -= 1

    async def dawdle(self, may_hang=True):
        if self.trap is not None and self.effects >= self.trap:
            self.trapped.set()
            if may_hang:
                await anyio.sleep_forever()
        for _ in range(self.chance.randrange(4)):
            await anyio.lowlevel.checkpoint()

    async def reply(self, request):
        self.requests += 1
        with self.effect():
            await self.dawdle()
        self.replies += 1
        last, usage = request.messages[-1], Usage(7, 3)
        if request.system == "front":
            return ScriptedReply(tool_calls=[tool_call("transfer_to_back")], usage=usage)
        if last.text.startswith("The conversation is now with"):
            last = request.messages[-3]
        # A model that joins a loop late is sent the task and the draft as well as its message.
        revision = re.search(r"<feedback>\n(.*)\n</feedback>", last.text)
        text = revision[1] if revision else last.text
        if request.tools and last.role == "user":
            return ScriptedReply(tool_calls=[tool_call("consult", text=text)], usage=usage)
        turns = sum(message.role == "user" for message in request.messages)
        return ScriptedReply(mix(request.system, text, turns), usage=usage)

    def watched(self, agent):
        return agent.hook(after_call=lambda _: self.finished.add(self.place()))

    def leaf(self, kind, name):
        async def step(text):
            with self.effect():
                await self.dawdle(may_hang=kind != "once")
                attempts = re.findall(r"attempt (\d)", current_call().path)
                if (kind == "flaky" and attempts[-1:] == ["1"]) or (
                    kind == "failing" and is_even(text)
                ):
                    raise Boom("boom")
                return mix(name, text)

        async def question(text):
            return await ask(text, data=name)

        if kind == "ask":
            return as_agent(question, name=name)
        function = partial(mix, name) if kind == "thread" else step
        return self.watched(as_agent(function, name=name, at_most_once=kind == "once"))

    def side_by_side(self, name, parts, *, count=2, is_race=False):
        """Return the parts of a flow that cuts off the others when one fails or wins."""
        return parts

    def expiring(self, agent):
        async def hang(_):
            await anyio.sleep_forever()

        return Timeout(agent >> hang, 0.004)

    def build(self, shape):
        kind, name = shape.kind, shape.name
        parts = [self.build(part) for part in shape.parts]
        a, b, *_ = [*parts, None, None]

        async def consult(text: str) -> str:
            return (await a.call(text)).output

        async def tried(agent, text):
            try:  # in a Retry, so that a failure leaves nothing in the conversations
                return (await Retry(agent, attempts=1, name=agent.name).call(text)).output
            except Boom as error:
                return f"{type(error).__name__}: {error}"

        async def catch(text):
            return await b.call(mix(await tried(a, text)))

        async def gather(text):
            outputs = [None, None]

            async def one(index):
                outputs[index] = await tried(SequentialFlow([parts[index]], name=str(index)), text)

            async with anyio.create_task_group() as tasks:
                for index in self.chance.sample([0, 1], 2):
                    tasks.start_soon(one, index)
            return mix(outputs)

        async def joined(outputs):
            return mix([x if isinstance(x, str) else f"{type(x).__name__}: {x}" for x in outputs])

        async def lose(_):
            raise Boom("boom")

        async def rate(text):
            return Verdict(is_even(text), text)

        async def approve(text):
            return Verdict(True, text)

        async def approve_third(text):
            return Verdict(current_cycle().number == 3, text, score=0)

        async def reasons(verdict):
            return mix([check.reason for check in verdict.checks])

        match kind:
            case "model" | "tool":
                tools = [consult] if kind == "tool" else []
                agent = LLMAgent(name=name, model=self.model, system_prompt=name, tools=tools)
                return self.watched(agent)
            case "handoff":
                front = LLMAgent(name="front", model=self.model, system_prompt="front")
                back = LLMAgent(name="back", model=self.model, system_prompt=name, tools=[consult])
                return HandoffFlow([front, self.watched(back)], handoffs={front: back}, name=name)
            case "guard":
                # In a map of one item, whose conversations start empty: a guard thins them out.
                alone = as_agent(lambda text: [text], blocking=False) >> MapFlow(a) >> "".join
                checks = {"input": partial(mix, "in"), "output": partial(mix, "out")}
                return Guard(alone, **checks, name=name)
            case "sequence":
                return SequentialFlow(parts, name=name)
            case "cycle" | "observed":
                return CycleFlow([a], observer=b, cycles=2, name=name)
            case "broadcast" | "collect":
                errors = "collect" if kind == "collect" else "raise"
                parts = parts if kind == "collect" else self.side_by_side(name, parts)
                return BroadcastFlow(parts, errors=errors, name=name) >> joined
            case "map":
                split = as_agent(lambda text: [text + x for x in "xyz"], blocking=False)
                [a] = self.side_by_side(name, [a], count=3)
                return split >> MapFlow(a, concurrency=self.concurrency, name=name) >> joined
            case "branch":
                return BranchFlow(as_agent(is_even, blocking=False), {True: a, False: b}, name=name)
            case "retry":
                return Retry(a, attempts=2, wait=0, name=name)
            case "fallback":
                return Fallback(parts, name=name)
            case "timeout":
                return Timeout(a, 60, name=name)
            case "expired":
                return Fallback([self.expiring(a), b], name=name)
            case "throttle":
                return Throttle(a, concurrency=1, name=name)
            case "hooked":
                return SequentialFlow([a], name=name).hook(
                    alter_message_before_call=partial(mix, "before"),
                    before_step=lambda _: anyio.lowlevel.checkpoint(),
                    alter_message_after_call=partial(mix, "after"),
                )
            case "catch":
                return as_agent(catch, name=name)
            case "gather":
                return as_agent(gather, name=name)
            case "graph":
                sides = [SequentialFlow([a], name="a"), SequentialFlow([b], name="b")]
                return _graph(name, *self.side_by_side(name, sides))
            case "race":
                return Race(self.side_by_side(name, [a >> lose, b], is_race=True), name=name)
            case "panel" | "gate":
                judges = [part >> rate for part in parts]
                judges = judges if kind == "gate" else self.side_by_side(name, judges)
                return Panel(judges, short_circuit=kind == "gate", name=name) >> reasons
            case "best":
                return BestOf(a, 2, judge=b >> approve, name=name)
            case "escalate":
                return CycleFlow([Escalate(parts)], observer=approve_third, cycles=3, name=name)
        return self.leaf(kind, name)


def _graph(name, a, b):
    @node(output_name=("text", "passes"), blocking=False)
    def join(left, right, passes=0):
        return mix([left, right]), passes + 1

    @route(targets=["start", END], blocking=False)
    def again(passes):
        return "start" if passes < 2 else END

    start = node(lambda text: text, name="start", output_name="copy", blocking=False)
    left = node(a, input_name="copy", output_name="left")
    right = node(b, input_name="copy", output_name="right")
    return Graph([start, left, right, join, again], name=name, output="text")
