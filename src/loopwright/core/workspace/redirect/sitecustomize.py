"""Has any Python that starts in a copy of a workspace import the copy's code.

An editable install names the original folder, in `sys.path` or in a finder of its own, so the
copy's tests would pass or fail on the original's code. Python imports this file at its start,
because a command in a copy has this folder in `PYTHONPATH`. It may be an older Python than ours.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location

_ORIGINAL = os.environ.get("LOOPWRIGHT_ORIGINAL", "")
_COPY = os.environ.get("LOOPWRIGHT_COPY", "")


def _in_copy(path: str) -> str:
    """Return the copy's counterpart of a path, or the path itself if the copy has none."""
    real = os.path.realpath(path)
    if os.path.commonpath([real, _ORIGINAL]) != _ORIGINAL:
        return path
    counterpart = _COPY + real[len(_ORIGINAL) :]
    return counterpart if os.path.exists(counterpart) else path


class _Redirect:
    """Asks the finders that editable installs have added, and corrects their answers."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if path is None else ():
            spec = finder.find_spec(name, None) if hasattr(finder, "find_spec") else None
            if spec is None:
                continue
            if spec.has_location and spec.origin and _in_copy(spec.origin) != spec.origin:
                return spec_from_file_location(name, _in_copy(spec.origin))
            return spec
        return None


def _run_the_hidden_one() -> None:
    """Run the `sitecustomize` that Python would have found without this one."""
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != here])
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    if _ORIGINAL and _COPY:
        sys.path[:] = map(_in_copy, sys.path)
        sys.meta_path.insert(0, _Redirect())
    _run_the_hidden_one()
