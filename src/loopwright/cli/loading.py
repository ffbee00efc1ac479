"""Finding the agent that `app.py:flow` or `package.module:flow` names."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable, Iterator
from functools import reduce
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core.agents.base import BaseAgent
from ..core.agents.functions import as_agent
from ..core.agents.structure import outline
from ..core.values import checks
from ..core.values.errors import ConfigError
from ..observe.formatting import format_error
from .exits import CommandError
from .parameters import with_given_parameters

_OURS = str(Path(__file__).parent.parent)


def load_flow(target: str) -> BaseAgent[Any, Any]:
    return load_flows([target])[0]


def load_flows(targets: Iterable[str]) -> list[BaseAgent[Any, Any]]:
    """Load flows, with the changes that the command's `--parameters` and `--set` ask for."""
    return with_given_parameters([load_flow_as_written(target) for target in targets])


def load_applications(targets: Iterable[str]) -> list[BaseAgent[Any, Any]]:
    """Load flows as `load_flows` does. A bare `app.py` stands for its outermost agents."""
    flows = []
    for target in targets:
        place, name = _split(target)
        flows += [load_flow_as_written(target)] if name else _outermost_agents(place)
    return with_given_parameters(flows)


def _outermost_agents(place: str) -> list[BaseAgent[Any, Any]]:
    values = vars(_import(place)).values()
    agents = {id(value): value for value in values if isinstance(value, BaseAgent)}
    inner = {id(part) for agent in agents.values() for part in _parts_within(agent)}
    if not agents:
        raise CommandError(f"{place} has no agents. For a function, write {place}:function.")
    return [agent for key, agent in agents.items() if key not in inner]


def _parts_within(agent: BaseAgent[Any, Any]) -> Iterator[BaseAgent[Any, Any]]:
    for part in outline(agent).parts:
        yield part
        yield from _parts_within(part)


def load_flow_as_written(target: str) -> BaseAgent[Any, Any]:
    found, offer = _find(target, "flow")
    if isinstance(found, type) or not (callable(found) or hasattr(found, "call")):
        what = "a class" if isinstance(found, type) else f"of type {type(found).__name__}"
        raise CommandError(f"{target} is {what}, not an agent or a function.{offer}")
    try:
        return as_agent(found)
    except ConfigError as error:
        raise CommandError(f"{target} is not an agent. {error}") from None


def load_function(target: str, noun: str) -> Any:
    return _find(target, noun)[0]


def _split(target: str) -> tuple[str, str]:
    """Return the file or module, and the name in it, which may be missing."""
    place, _, name = target.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        return target.removesuffix(":"), ""
    return place, name


def _find(target: str, noun: str) -> tuple[Any, str]:
    """Return what `target` names, and a sentence on the agents beside it, for an error."""
    place, name = _split(target)
    module = _import(place)
    agents = [key for key, value in vars(module).items() if isinstance(value, BaseAgent)]
    agents = agents if noun == "flow" else []
    offer = f" Its agents are {', '.join(agents)}." if agents else ""
    if not name:
        raise CommandError(
            f"Name the {noun} too, as in {place}:{agents[-1] if agents else noun}.{offer}"
        )
    try:
        return reduce(getattr, name.split("."), module), offer
    except AttributeError:
        raise CommandError(
            f"{place} has no {name!r}.{checks.nearest(name, vars(module))}{offer}"
        ) from None


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Return a traceback's frames from where the library last called the user's code."""
    frames: list[traceback.FrameSummary] = []
    follows_ours = False
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename.startswith(_OURS):
            follows_ours = True
        elif not frame.filename.startswith("<frozen") and not _is_library_frame(frame):
            frames = [frame] if follows_ours else [*frames, frame]
            follows_ours = False
    return frames


def _is_library_frame(frame: traceback.FrameSummary) -> bool:
    path = Path(frame.filename)
    return path.name == "contextlib.py" or not {"anyio", "importlib", "tenacity"}.isdisjoint(
        path.parts
    )


def _import(place: str) -> ModuleType:
    is_file = place.endswith(".py") or not all(part.isidentifier() for part in place.split("."))
    if is_file and not Path(place).is_file():
        raise CommandError(
            f"There is no file {place}. Name a flow as app.py:flow or package.module:flow."
        )
    sys.path.insert(0, str(Path.cwd()))
    try:
        return _run_file(Path(place).resolve()) if is_file else import_module(place)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise CommandError(
                f"There is no module {place} here or among the installed ones."
            ) from None
        frames = [] if isinstance(error, SyntaxError) else user_frames(error)
        where = f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""
        fix = ""
        if isinstance(error, SystemExit):
            fix = ' Put the code that exits under `if __name__ == "__main__":`.'
        elif "relative import" in str(error):
            fix = " Name it as package.module:flow."
        raise CommandError(
            f"{place} could not be imported{where}: {format_error(error)}{fix}"
        ) from None


def _run_file(path: Path) -> ModuleType:
    """Import a file under its own name, beside its neighbours, as `python` would find them."""
    name = path.stem
    while (taken := sys.modules.get(name)) is not None:
        if getattr(taken, "__file__", None) == str(path):
            return taken
        name += "_"
    sys.path.insert(0, str(path.parent))
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    loader.exec_module(module)
    return module
