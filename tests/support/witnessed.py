"""Nestings with user code that calls agents, and a record of all that a run of one has done."""

from collections import Counter, defaultdict
from itertools import count

import anyio

from loopwright import (
    Flow,
    LLMAgent,
    Memory,
    SequentialFlow,
    Timeout,
    as_agent,
    ask,
    current_call,
)
from tests.support.nestings import ARITY, LEAVES, World, mix, random_shape

_LEAVES = [*LEAVES, "remembering", "advised"]
_ARITY = ARITY | {"tickets": 1, "watching": 2, "altering": 2, "choosing": 2}


def shape_of(seed):
    return random_shape(seed, _LEAVES, _ARITY)


def said(messages):
    return tuple((each.role, each.text) for each in messages)


class Choosing(Flow):
    async def orchestrate(self, context, message):
        async def pick():
            return (await self.parts[0].call(message)).output

        return await context.step(self.parts[1], await context.choose(pick))


class Witnessed(World):
    """Each of its `done` starts with the path of the step, request or hook that finished."""

    def __init__(self, seed):
        super().__init__(seed)
        self.done = Counter()
        self.own_memories = {}
        self.holders = defaultdict(set)  # of each ticket
        self._tickets = count()

    def note(self, *what):
        self.done[current_call().path, *what] += 1

    def watched(self, agent):
        return super().watched(agent).hook(after_call=lambda result: self.note(result.output))

    async def reply(self, request):
        reply = await super().reply(request)
        self.note(request.system, said(request.messages))
        return reply

    def build(self, shape):
        kind, name = shape.kind, shape.name
        if kind in ARITY or kind in LEAVES:
            return super().build(shape)
        a, b, *_ = [*map(self.build, shape.parts), None, None]

        async def hook(text):
            output = (await a.call(text)).output
            self.note("hook", output)
            return output

        match kind:
            case "tickets":
                return self.tickets(name, a)
            case "watching":
                return SequentialFlow([b], name=name).hook(before_call=hook)
            case "altering":
                return SequentialFlow([b], name=name).hook(alter_message_after_call=hook)
            case "choosing":
                return Choosing([a, b], name=name)
            case "remembering":
                return self.remembering(name)
        return self.advised(name)

    def remembering(self, name):
        memory = self.own_memories[name] = Memory()
        agent = LLMAgent(name=name, model=self.model, system_prompt=name, memory=memory)
        return self.watched(agent)

    def advised(self, name):
        adviser = self.remembering(name)

        async def human(question):
            return (await adviser.call(question.text)).output

        async def advised(text):
            return await as_agent(ask).call(text, human=human)

        return as_agent(advised, name=name)

    def tickets(self, name, then):
        """Tasks make equal first calls, after waits that differ from one resume to the next."""

        @as_agent
        async def issue(_):
            with self.effect():
                await self.dawdle()
                return next(self._tickets)

        issue.hook(after_call=lambda _: self.finished.add(self.place()))

        async def serve(user):
            await anyio.sleep(self.chance.random() / 500)
            self.holders[(await issue.call("ticket")).output].add(user)

        async def tickets(text):
            async with anyio.create_task_group() as tasks:
                for user in range(3):
                    tasks.start_soon(serve, user)
            return await then.call(mix(name, text))

        return as_agent(tickets, name=name)


class Unhurried(Witnessed):
    """Cuts no branch off, and so does all that any run could. `may_be_cut` has their paths."""

    concurrency = 3

    def __init__(self, seed):
        super().__init__(seed)
        self.may_be_cut = set()

    def expiring(self, agent):
        async def hang(_):
            raise TimeoutError

        late = Timeout(agent >> hang, 60)
        return late.hook(before_call=lambda _: self.may_be_cut.add(current_call().path))

    def side_by_side(self, name, parts, *, count=2, is_race=False):
        meetings = {}

        async def wait_for_the_others(ending):
            path = current_call().path
            flow = path[: path.rindex(f"/{name}/")]
            endings, all_have_ended = meetings.setdefault(flow, ({}, anyio.Event()))
            endings[path] = isinstance(ending, Exception) != is_race  # whether it cuts them off
            if len(endings) == count:
                del meetings[flow]
                for one, cuts in endings.items():
                    self.may_be_cut.update(other for other in endings if cuts and other != one)
                all_have_ended.set()
            await all_have_ended.wait()

        hooks = dict.fromkeys(["after_call", "on_error"], wait_for_the_others)
        return [part.hook(**hooks) for part in parts]
