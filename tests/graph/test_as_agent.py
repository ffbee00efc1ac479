"""A graph is an agent, and any agent is a node."""

import inspect
import math
import threading

import anyio
import pytest

from loopwright import (
    END,
    CycleFlow,
    Graph,
    LLMAgent,
    MapFlow,
    Result,
    Retry,
    StoppedByAbort,
    Timeout,
    Usage,
    as_agent,
    node,
    partial_result,
    route,
)
from loopwright.testing import ScriptedModel
from tests.support.cancelling import every_cancellation, no_task_left
from tests.support.graphs import gate, step, traced

pytestmark = pytest.mark.anyio


@node(output_name="n")
async def double(n: int) -> int:
    """Twice as much."""
    return n * 2


@route(targets=[double, END])
def again(n: int, bar: int = 10) -> str:
    return double if n < bar else END


async def test_decorated_functions_stay_as_they_were():
    assert (await double(2), again(n=11)) == (4, END)
    assert (double.__name__, double.__doc__) == ("double", "Twice as much.")
    assert list(inspect.signature(again).parameters) == ["n", "bar"]
    assert (again.inputs, again.targets) == (("n", "bar"), ("double", END))


async def test_a_node_can_be_used_twice_under_another_name():
    graph = Graph([double, node(double, name="redouble"), node(again, name="more")])
    assert (await traced(graph, 1))[1] == "double redouble more double redouble more"


async def test_plain_nodes_run_in_a_thread_unless_told_otherwise():
    graph = Graph(
        [
            node(lambda: threading.get_ident(), name="a", output_name="a"),
            node(lambda: threading.get_ident(), name="b", output_name="b", blocking=False),
        ]
    )
    result = await graph.call({})
    assert result["a"] != result["b"] == threading.get_ident()


async def test_a_mapping_is_the_one_input_when_that_is_annotated_as_one():
    @node(output_name="keys")
    def keys(table: dict[str, int]) -> list[str]:
        return list(table)

    graph = Graph([keys], output="keys")
    assert (await graph.call({"a": 1})).output == ["a"]
    assert (await graph.call({"table": {"b": 1}})).output == ["b"]


async def test_it_nests_in_flows_and_shares_nothing_between_calls():
    graph = Graph([double, again], output="n")
    assert (await (MapFlow(graph) >> sum).call([1, 3, 5])).output == 16 + 12 + 10
    inputs = {"n": 1}
    once = Graph([double, step("name", "text", lambda n: str(n))])
    assert (await CycleFlow([once], cycles=3).call(inputs)).output == {"n": 8, "text": "8"}
    assert inputs == {"n": 1}


async def test_any_agent_is_a_node_or_a_route():
    class Splitter:
        def call(self, message):
            return divmod(message["a"], message["b"])

    graph = Graph(
        [
            node(Splitter(), input_name=("a", "b"), output_name=("whole", "rest")),
            route(
                as_agent(lambda n: "show" if n else "END"), input_name="rest", targets=["show", END]
            ),
            node(as_agent(abs) >> str, name="show", input_name="whole", output_name="text"),
        ]
    )
    assert (await graph.call({"a": 7, "b": 2}))["text"] == "3"
    assert "text" not in (await graph.call({"a": 8, "b": 2})).output


@pytest.mark.parametrize(
    "inner",
    [
        node(Graph([double, again])),
        node(Graph([double, again], output="n")),
        node(Graph([double, again]), output_name="n"),
    ],
)
async def test_a_graph_is_a_node_with_its_own_names(inner):
    graph = Graph([step("start", "n", lambda x: x + 1), inner, step("end", "z", lambda n: -n)])
    assert (graph.inputs.required, graph.inputs.optional) == (("x",), ("bar",))
    assert (await graph.call(2))["z"] == -12
    assert (await graph.call({"x": 2, "bar": 20}))["z"] == -24


async def test_a_nested_graph_starts_its_loops_afresh_and_may_omit_outputs():
    inner = Graph(
        [
            step("work", "done", lambda outer: outer),
            step("count", "tries", lambda tries=0: tries + 1),
            gate("more", ["work", "never", END], lambda done, tries: "work" if tries < 2 else END),
            step("never", "extra", lambda: 1),
        ]
    )
    graph = Graph(
        [
            step("start", "outer", lambda outer=0: outer + 1),
            node(inner),
            gate("again", ["start", END], lambda done, extra=0: "start" if done < 3 else END),
        ]
    )
    assert (await graph.call({})).output == {"outer": 3, "done": 3, "tries": 2}


async def test_hooks_usage_and_paths_come_from_the_core():
    spend = step("spend", "n", lambda n: Result(n + 4, usage=Usage(input_tokens=5)))
    pick = gate("pick", ["spend", END], lambda n: Result("spend" if n < 8 else END))
    before, paths = [], []
    graph = Graph([spend, pick], name="g").hook(before_step=lambda s: before.append(s.message))
    result = await graph.call(0, on_event=lambda event: paths.append(event.path))
    assert before == [{"n": 0}, {"n": 4}, {"n": 4}, {"n": 8}]
    assert result.usage.input_tokens == 10
    assert "g/pass 2/pick" in paths


async def test_it_is_not_completed_when_a_node_was_cut_short():
    loop = CycleFlow([lambda n: n + 1], cycles=2, until=lambda n: n > 5)
    graph = Graph([node(loop, input_name="x", output_name="y")])
    assert [(await graph.call(x)).completed for x in (0, 5)] == [False, True]


async def test_a_long_loop_keeps_only_its_latest_results():
    add = step("add", "n", lambda n: n + 1)
    graph = Graph([add, gate("more", [add, END], lambda n: add if n < 900 else END)])
    result = await graph.call(0)
    assert result["n"] == 900
    assert len(result.steps) < 1200


async def test_no_node_waits_for_one_that_it_does_not_depend_on():
    started = {name: anyio.Event() for name in "cd"}

    def meeting(name, inputs, *others):
        async def run(arguments):
            if name in started:
                started[name].set()
            for other in others:
                await started[other].wait()

        return node(run, name=name, input_name=inputs, output_name=f"from_{name}")

    # b needs c to have started, and c needs d, which comes after b.
    graph = Graph(
        [
            meeting("a", ()),
            meeting("b", (), "c"),
            meeting("c", ("from_a",), "d"),
            meeting("d", ("from_a", "from_b")),
        ]
    )
    with anyio.fail_after(10):
        assert (await traced(graph))[1] == "a b c d"


def hanging():
    """Return a graph whose two side-by-side nodes never finish, and what happens to them."""
    both, log = anyio.Event(), []

    async def hang(x):
        log.append("started")
        if len(log) == 2:
            both.set()
        try:
            await anyio.sleep_forever()
        finally:
            log.append("cleaned")

    nodes = [node(hang, name=name, output_name=name) for name in "ab"]
    after = step("after", (), lambda a: log.append("after"))
    return Graph([step("first", "x", lambda: 1), *nodes, after]), both, log


@every_cancellation
@pytest.mark.parametrize("nested", [False, True])
async def test_cancellation_reaches_every_node(cancel, nested):
    graph, both, log = hanging()
    async with no_task_left():
        await cancel(Graph([node(graph)]) if nested else graph, {}, both)
    assert log == ["started", "started", "cleaned", "cleaned"]


async def test_an_abort_gives_the_values_so_far():
    graph, both, _ = hanging()
    async with graph.start({}) as run:
        await both.wait()
        run.abort()
        result = await run.result()
    assert (result.output, result.stopped) == ({"x": 1}, StoppedByAbort())


async def test_an_endless_graph_that_never_waits_can_be_cancelled():
    count = step("count", "n", lambda n=0: n + 1)
    graph = Graph([count, gate("again", [count], lambda n: count)], max_iterations=math.inf)
    with anyio.move_on_after(0.02) as scope:
        await graph.call({})
    assert scope.cancelled_caught


async def test_a_failure_cancels_its_siblings_and_arrives_as_it_was_raised():
    graph, both, log = hanging()

    @node
    async def fail():
        await both.wait()
        raise KeyError("no")

    with pytest.raises(KeyError) as caught:
        await Graph([node(graph), step("quick", "y", lambda: 2), fail], name="g").call({})
    assert log.count("cleaned") == 2
    assert caught.value.__notes__ == ["in step g/pass 1/fail"]
    assert partial_result(caught.value).output == {"y": 2}


async def test_a_decorated_method_is_a_node_of_its_instance():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @node(output_name="y")
        def scale(self, x):
            return x * self.factor

    assert Scaler(2).scale(5) == 10
    assert (await Graph([Scaler(3).scale]).call(5)).output == {"x": 5, "y": 15}


async def test_a_model_that_routes_may_end_its_reply_with_a_newline():
    chooser = LLMAgent(name="chooser", model=ScriptedModel(["count\n", " END\n"]))
    count = node(lambda n=0: n + 1, name="count", output_name="n")
    graph = Graph([count, route(chooser, input_name="n", targets=[count, END])])
    assert (await graph.call({}))["n"] == 2


async def test_a_node_in_a_retry_keeps_its_name():
    def clean(text):
        return text.strip()

    first = node(Retry(clean), input_name="text", output_name="tidy")
    second = node(Retry(Timeout(len, 60)), input_name="tidy", output_name="size")
    named = node(Retry(clean), name="retry", input_name="text")
    assert (first.name, second.name, named.name) == ("clean", "len", "retry")
    assert (await Graph([first, second]).call(" ab "))["size"] == 2


async def test_a_graph_that_finished_no_node_has_no_work_of_its_own():
    graph = Graph([step("divide", "share", lambda n: 1 / n)])
    for flow, work in [(graph, None), (as_agent(int) >> graph, 0)]:
        with pytest.raises(ZeroDivisionError) as failure:
            await flow.call(0)
        assert partial_result(failure.value).output == work


async def test_what_a_nested_graph_omits_is_not_taken_from_an_earlier_pass():
    seen = []
    inner = Graph(
        [
            gate("pick", ["search", END], lambda n: "search" if n == 1 else END),
            step("search", "found", lambda: "page"),
        ]
    )
    graph = Graph(
        [
            step("count", "n", lambda n=0: n + 1),
            node(inner),
            step("join", "both", lambda found=None: seen.append(found)),
            gate("again", ["count", END], lambda n, both: "count" if n < 2 else END),
        ]
    )
    await graph.call({})
    assert seen == ["page", None]
