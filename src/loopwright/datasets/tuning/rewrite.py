"""`Rewrite`: new texts for a parameter, from reflecting on failed rows, by the `gepa` package.

gepa decides which text to improve next and which to keep. It is synchronous, so it runs in a
thread, and whatever costs money comes back to the event loop and its budget. It is given texts and
the positions of rows, and no folder: it stores nothing, and a resume runs it again from its seed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast

from ...core.runtime.threads import BRIDGE, in_thread
from ...core.values import checks
from ...core.values.errors import ConfigError

if TYPE_CHECKING:
    from ...models.choose import ModelChoice

T = TypeVar("T")
Texts = dict[str, str]  # by the parameter's key

_ROWS_SHOWN = 3  # in one request
_REQUEST = """\
A program that calls a language model has a text setting named {key}. It now reads:
```
<curr_param>
```

Here are tasks on which the program did badly, with what it wrote and how that was judged:
```
<side_info>
```

Work out what went wrong, and write a better text for the setting. It will be used on other tasks \
of this kind, so state general rules and do not mention these tasks or their answers. Keep what \
works, and any placeholder. Every word is paid for on each run, so be brief.{instructions}

Reply with the new text alone, between ``` marks."""


class Rewrite:
    """In a tuning's `space`, has a model write the texts to try. Needs `loopwright[tune]`.

    The model is shown rows of the search that scored badly: the message, the drafts, the critic's
    feedback and the score.

    Args:
        tries: The most texts to ask for.
        columns: Other columns that it may see, such as the one with the right answer.
        instructions: Added to its request, such as "Keep the rules about refunds."
    """

    def __init__(
        self,
        model: ModelChoice,
        *,
        tries: int = 6,
        columns: Sequence[str] = (),
        instructions: str = "",
    ) -> None:
        from ...llm.agent import LLMAgent

        if find_spec("gepa") is None:
            raise ConfigError("Rewrite needs gepa. Install the extra loopwright[tune].")
        if not isinstance(instructions, str):
            raise ConfigError(f"instructions must be a text, not a {type(instructions).__name__}.")
        if not isinstance(columns, str | list | tuple):
            raise ConfigError(f'columns must be a list, such as ["answer"], not {columns!r}.')
        self.tries = checks.count("tries", tries)
        self.columns = (columns,) if isinstance(columns, str) else tuple(columns)
        self.instructions = instructions
        self.agent = LLMAgent(name="rewrite", model=model, remember=False)

    def __repr__(self) -> str:
        return f"Rewrite(tries={self.tries})"


class RowOutcome(NamedTuple):
    """How some texts did on one row. `account` is what a reflection is told of it, by key."""

    score: float
    account: Mapping[str, Mapping[str, Any]]


class Bench(Protocol):
    """What gepa's adapter needs of a tuning. Any error that it raises ends the rewriting."""

    async def outcomes(self, texts: Texts, rows: Sequence[int]) -> list[RowOutcome]: ...

    async def reflect(self, rewrite: Rewrite, request: str) -> str: ...

    def accepts(self, texts: Texts) -> bool: ...

    def keep(self, texts: Texts) -> None: ...


async def evolve(
    bench: Bench,
    rewrites: Mapping[str, Rewrite],
    first: Texts,
    *,
    failed: list[int],
    checked: list[int],
    perfect: float,
    seed: int,
) -> None:
    """Reflect on the `failed` rows, and have `bench` keep each set of texts that mends some.

    gepa scores those on the `checked` rows, to choose which to build on.
    """
    adapter = _Adapter(bench, rewrites)

    def optimize() -> None:
        from gepa.api import optimize

        try:
            optimize(
                first,
                trainset=failed,
                valset=checked,
                adapter=cast(Any, adapter),
                reflection_minibatch_size=min(_ROWS_SHOWN, len(failed)),
                perfect_score=perfect,
                stop_callbacks=adapter.is_done,
                logger=adapter,
                track_best_outputs=False,
                seed=seed,
            )
        except _Halt as halt:
            raise halt.error from None

    await in_thread(optimize)


class _Halt(BaseException):
    """Carries an error past gepa, which would swallow an `Exception` and ask the model again."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Adapter:
    """gepa's view of a tuning. Its methods run in gepa's thread."""

    def __init__(self, bench: Bench, rewrites: Mapping[str, Rewrite]) -> None:
        self._bench = bench
        self._rewrites = rewrites
        self._asked: Counter[str] = Counter()
        self._rounds = 0

    def evaluate(self, batch: list[int], candidate: Texts, capture_traces: bool = False) -> Any:
        from gepa.core.adapter import EvaluationBatch

        outcomes = _on_the_loop(partial(self._bench.outcomes, candidate, batch))
        scores = [each.score for each in outcomes]
        return EvaluationBatch([None] * len(batch), scores, outcomes if capture_traces else None)

    def make_reflective_dataset(
        self, candidate: Texts, eval_batch: Any, components_to_update: list[str]
    ) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        outcomes: list[RowOutcome] = eval_batch.trajectories
        return {key: [each.account[key] for each in outcomes] for key in components_to_update}

    def propose_new_texts(
        self,
        candidate: Texts,
        reflective_dataset: Mapping[str, Sequence[Mapping[str, Any]]],
        components_to_update: list[str],
    ) -> Texts:
        texts = dict(candidate)
        for key in components_to_update:
            if self._asked[key] < self._rewrites[key].tries:
                self._asked[key] += 1
                text = self._proposal(key, candidate[key], reflective_dataset[key])
                if text and self._bench.accepts(texts | {key: text}):
                    texts[key] = text
        return {key: texts[key] for key in components_to_update}

    def is_done(self, gepa_state: Any) -> bool:
        for texts in gepa_state.program_candidates[1:]:
            self._bench.keep(texts)
        # A round asks for nothing if its rows are all mended, so rounds are limited as well.
        tries = sum(each.tries for each in self._rewrites.values())
        self._rounds += 1
        return self._asked.total() >= tries or self._rounds > 4 * tries

    def log(self, message: str) -> None:
        """gepa prints its progress unless it is given a logger."""

    def _proposal(self, key: str, text: str, accounts: Sequence[Mapping[str, Any]]) -> str:
        from gepa.strategies.instruction_proposal import InstructionProposalSignature as Proposal

        rewrite = self._rewrites[key]
        instructions = f"\n\n{rewrite.instructions}" if rewrite.instructions else ""
        request = Proposal.prompt_renderer(
            {
                "current_instruction_doc": text,
                "dataset_with_feedback": accounts,
                "prompt_template": _REQUEST.format(key=key, instructions=instructions),
            }
        )
        reply = _on_the_loop(partial(self._bench.reflect, rewrite, str(request)))
        return Proposal.output_extractor(reply)["new_instruction"]


def _on_the_loop(work: Callable[[], Awaitable[T]]) -> T:
    bridge = BRIDGE.get()
    assert bridge is not None
    try:
        return bridge.run(work)
    except Exception as error:
        raise _Halt(error) from None
