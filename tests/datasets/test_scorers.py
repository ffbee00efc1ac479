import pytest

from loopwright import ConfigError, Critic, LLMAgent, LoopwrightWarning, Panel, Verdict
from loopwright.datasets import evaluate
from loopwright.testing import ScriptedModel
from tests.support.trajectories import itself, script, scripted_loop

pytestmark = pytest.mark.anyio

TASKS = [{"task": "Say four"}, {"task": "Say nine"}]


def says_four(task):
    return "It is four."


def on_topic(request):
    passed = request.messages[-1].text.count("four") == 2
    return {"criterion_1": {"reasons": "Compared.", "passed": passed, "fix": "Read the task."}}


@pytest.mark.parametrize("form", ["critic", "panel", "inside a function"])
async def test_a_judge_is_a_scorer_that_sees_the_task(form):
    critic = Critic(model=ScriptedModel(on_topic), criteria=["It does the task."])
    scorer = {
        "critic": critic,
        "panel": Panel([critic, lambda text: text.endswith(".")]),
        "inside a function": lambda output, row: critic.call(output),
    }[form]
    found = await evaluate(says_four, TASKS, scorer=scorer)
    [failure] = found["says_four"].failures
    assert (failure.key, found["says_four"].rows[1].score) == (2, 1)
    assert "Read the task." in failure.feedback
    assert (found.scorer_usage.requests, found["says_four"].usage.requests) == (2, 0)


async def test_a_judge_still_sees_the_task_after_the_scorer_has_called_another_agent():
    critic = Critic(model=ScriptedModel(on_topic), criteria=["It does the task."])
    extractor = LLMAgent(model=ScriptedModel(lambda request: request.messages[-1].text))

    async def scorer(output, row):
        return await critic.call((await extractor.call(output)).output)

    found = await evaluate(says_four, TASKS, scorer=scorer)
    assert found["says_four"].scores == {1: 1, 2: 0}


async def test_of_several_metrics_the_first_ranks():
    def metrics(output, row):
        return {"right": Verdict("four" in output), "length": len(output)}

    found = await evaluate({"long": lambda _: "x" * 50, "right": says_four}, TASKS, scorer=metrics)
    assert found["long"].metrics == found["long"].rows[1].metrics == {"right": 0, "length": 50}
    lines = [" ".join(line.split()) for line in str(found).splitlines()]
    assert lines[0].startswith("right scores best")
    assert lines[3] == "flow right 95% interval length errors"


async def test_metrics_in_another_order_are_the_scorers_failure():
    def fickle(output, row):
        return {"a": 1, "b": 0} if row["task"] == "Say four" else {"b": 0, "a": 1}

    with pytest.warns(LoopwrightWarning):
        found = await evaluate(says_four, TASKS, scorer=fickle, concurrency=1)
    assert "was 'a' and is now 'b'" in found["says_four"].errors[2]


async def test_a_failure_on_an_early_draft_is_shown_and_is_no_gain():
    rows = [script("x", 1)] * 10 + [script(1, 1)] * 2
    with pytest.warns(LoopwrightWarning, match="scorer failed on .* 10 of 12 rows, first with Val"):
        found = await evaluate(scripted_loop(2), rows, scorer=itself)
    assert str(found).startswith(
        "Revising changed no row's score in loop: it is 100.0%. That is of"
    )
    assert [(cap.unscored, cap.improved) for cap in found["loop"].by_cycle] == [(10, 0), (0, 0)]
    first = found["loop"].rows[1].drafts[0]
    assert first.score is None and "ValueError" in first.error
    assert "The scorer failed on an earlier draft" in found.to_html()


@pytest.mark.filterwarnings("ignore::loopwright.LoopwrightWarning")
async def test_a_scorers_failures_make_no_flow_clearly_better():
    rows = [{"n": n} for n in range(20)]
    found = await evaluate({"a": lambda _: 1, "b": lambda n: "x" if n else 1}, rows, scorer=itself)
    assert "not clearly above b" in str(found) and "beats" not in str(found)


async def test_with_negative_scores_a_failure_needs_a_score_of_its_own():
    flows = {"works": lambda n: -1, "crashes": lambda n: 1 / 0}
    with pytest.raises(ConfigError, match="Pass failure_score="):
        await evaluate(flows, TASKS, scorer=itself)
    with pytest.warns(LoopwrightWarning, match="crashes has an error"):
        found = await evaluate(flows, TASKS, scorer=itself, failure_score=-100)
    assert str(found).startswith("works scores best")


async def test_negative_scores_are_refused_early_and_later_only_with_a_failure():
    ran = []

    async def invert(number):
        ran.append(number)
        return 1 / number

    async def mean(numbers):
        rows = [{"n": number} for number in numbers]
        found = await evaluate(invert, rows, message="n", scorer=itself, concurrency=1)
        return found["invert"].mean

    with pytest.raises(ConfigError, match="Pass failure_score="):
        await mean(range(-100, 1))
    assert ran == [-100]
    assert await mean([*range(1, 30), -1]) > 0
    with pytest.raises(ConfigError, match="The first failure was ZeroDivisionError"):
        await mean([*range(1, 30), -1, 0])
