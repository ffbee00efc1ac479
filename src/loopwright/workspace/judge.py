"""A judge that runs a command, such as a project's tests."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..core.agents.base import BaseAgent
from ..core.values import checks
from ..core.values.errors import ConfigError
from ..core.values.traits import Shape, Traits
from ..core.values.verdict import Verdict
from .running import checked_variables, end_of, run_to_judge

_LONGEST_FEEDBACK = 6000
_NOT_FOUND = 127  # the shell's status
# A draft may remove a script of the project's, whose path has a `/`, but not a program.
_MISSING_PROGRAM = re.compile(r"^/bin/sh: (?:.*\d: )?([^/\s]+): [^:]*$", re.MULTILINE)
# How long the tests took is no news to a model, and would keep its request out of a cache.
_TIME_TAKEN = re.compile(r" in \d+\.\d+s( \(\d+:\d\d:\d\d\))?(?=[ =]*$)", re.MULTILINE)


class Passes(BaseAgent[Any, Verdict]):
    _call_traits = Traits(kind="passes", shape=Shape.FUNCTION, judges_files=True)
    # A file of parameters is plain data, and must not be able to name a command.
    _not_parameters = ("name", "command", "env")

    def __init__(
        self,
        command: str,
        score: Callable[[str], float | None] | None,
        timeout: float,
        env: Mapping[str, str] | None,
        name: str | None,
    ) -> None:
        if not isinstance(command, str) or not command.strip():
            raise ConfigError(
                f'passes takes a command, as in passes("pytest -q"), not {command!r}.'
            )
        if score is not None:
            checks.function("score", score)
            checks.takes_one_argument("score", score)
        super().__init__(name=name)
        self._command = command
        self._score = score
        self._timeout = checks.amount("timeout", timeout)
        self._variables = checked_variables(env)

    async def handle(self, message: Any) -> Verdict:
        status, output = await run_to_judge(self._command, self._timeout, self._variables)
        missing = _MISSING_PROGRAM.search(output) if status == _NOT_FOUND else None
        if missing and missing[1] in self._command.split():
            raise ConfigError(
                f"The command {self._command!r} was not found. Install it, or give its whole "
                f"path. The shell said: {end_of(output, 200)}"
            )
        feedback = end_of(_TIME_TAKEN.sub("", output), _LONGEST_FEEDBACK)
        if status is None:
            late = f"`{self._command}` was stopped after {self._timeout:g} seconds."
            worst = 0 if self._score is None else -math.inf
            return Verdict(False, f"{feedback}\n{late}".lstrip(), worst)
        if self._score is not None:
            score = self._score(output)
        elif (score := count_passed(output)) is None:
            score = int(status == 0)
        ending = f"`{self._command}` ended with status {status}."
        return Verdict(status == 0, feedback or ending, score)

    def _caption(self) -> str:
        return self._command


def passes(
    command: str,
    *,
    score: Callable[[str], float | None] | None = None,
    timeout: float = 600,
    env: Mapping[str, str] | None = None,
    name: str | None = None,
) -> BaseAgent[Any, Verdict]:
    """Return a judge that runs a shell command in the workspace, and approves at exit status 0.

    The end of what the command prints is the feedback.

    Args:
        score: A function of that output; higher is better. By default it is the number of tests
            that passed, as pytest, unittest, Jest, Vitest, Mocha, Node, Cargo, `go test -v`,
            RSpec and Maven print it. For other output it is 1 or 0.
        timeout: Seconds after which the command is ended, and the draft rejected.
        env: Variables for the command. It inherits only a few, such as `PATH`, and so no keys.
    """
    return Passes(command, score, timeout, env, name)


def count_passed(output: str) -> int | None:
    """Return how many tests passed, if the output is that of a known runner."""

    def numbers(pattern: str) -> list[int]:
        return [int(each) for each in re.findall(pattern, output, re.MULTILINE)]

    if crates := numbers(r"^test result: \w+\. (\d+) passed"):  # Cargo has a line for each
        return sum(crates)
    if results := re.findall(r"^\s*--- (PASS|FAIL): ", output, re.MULTILINE):  # Go
        return results.count("PASS")
    # These give the number of all, and then of those that did not pass.
    for pattern in (
        r"^Ran (\d+) tests? in .*\n\s*((?:OK|FAILED).*)",  # unittest
        r"^(\d+) examples?, (.*)",  # RSpec
        r"Tests run: (\d+), (Failures: \d+, Errors: \d+(?:, Skipped: \d+)?)",  # Maven
    ):
        if found := re.findall(pattern, output, re.MULTILINE):
            total, others = found[-1]
            return max(0, int(total) - sum(map(int, re.findall(r"\d+", others))))
    # Only the last summary counts, because a failing test may print anything before it.
    summaries = re.findall(
        r"^(?:[= ]*\d+ \w+(?:, \d+ (?:subtests )?\w+)* in [\d.]+s.*"  # pytest
        r"|\s*Tests:? +\d+ .*"  # Jest and Vitest
        r"|\s*\d+ passing.*"  # Mocha
        r"|(?:#|\u2139) pass \d+)$",  # Node
        output,
        re.MULTILINE,
    )
    if not summaries:
        return None
    passed = re.search(r"(\d+) pass(?:ed|ing)|pass (\d+)", summaries[-1])
    return int(passed[1] or passed[2]) if passed else 0
