"""Write docs/reference/api.md from the public names and their docstrings."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

from loopwright.core.values.cached import cached_property

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "api.md"
MODULES = [
    "loopwright",
    "loopwright.datasets",
    "loopwright.models",
    "loopwright.workspace",
    "loopwright.serve",
    "loopwright.stores",
    "loopwright.temporal",
    "loopwright.testing",
]
SPECIAL = ("__rshift__",)


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("loopwright")


def shown(default):
    if inspect.isclass(default) or hasattr(default, "__name__"):
        return default.__name__
    text = repr(default)
    return "..." if default is ... or text.startswith("<") or len(text) > 60 else text


class Shown(str):
    __repr__ = str.__str__


def signature(function, *, method=False):
    """Names, kinds and defaults: what callers depend on, and the same on every Python."""
    found = list(inspect.signature(function).parameters.values())[method:]
    if found and (options := re.match(r"Unpack\[(\w+)", str(found[-1].annotation))):
        names = inspect.unwrap(function).__globals__[options[1]].__annotations__
        found[-1:] = [
            inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=...) for n in names
        ]
    plain = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else Shown(shown(p.default))
        )
        for p in found
    ]
    return str(inspect.Signature(plain))


def heading(name, thing):
    if inspect.isclass(thing):
        bases = [b.__name__ for b in thing.__mro__[1:] if b.__name__ in EXPORTED or b in BUILT_IN]
        constructs = is_ours(thing.__init__) or dataclasses.is_dataclass(thing)
        constructs &= not getattr(thing, "_is_protocol", False) and not issubclass(thing, Exception)
        constructs &= name not in NEVER_CONSTRUCTED
        parameters = signature(thing.__init__, method=True) if constructs else ""
        return f"class {name}{parameters}" + (
            f"  # derives from {', '.join(bases)}" if bases else ""
        )
    if inspect.isfunction(thing):
        return f"{'async ' * inspect.iscoroutinefunction(thing)}def {name}{signature(thing)}"
    return name


def members(kind):
    """Yield the public methods and properties that a class has, unless a public base lists them."""
    seen = set()
    for base in kind.__mro__:
        if base is not kind and base.__name__ in EXPORTED:
            seen.update(vars(base))
        for name, member in vars(base).items() if is_ours(base) else ():
            if name in seen or (name.startswith("_") and name not in SPECIAL):
                continue
            seen.add(name)
            if isinstance(member, property | cached_property):
                yield name, member
            elif inspect.isroutine(function := getattr(kind, name, None)) and callable(function):
                prefix = "async " * inspect.iscoroutinefunction(function)
                yield (
                    prefix + name + signature(function, method=inspect.isfunction(member)),
                    function,
                )


def prose(thing):
    """A docstring as Markdown, with its Args and Attributes sections as lists."""
    text = inspect.cleandoc(thing.__doc__ or "")
    text = re.sub(r"^(Args|Attributes):$", r"\1:\n", text, flags=re.MULTILINE)
    if re.search(r"^(Args|Attributes):$", text, re.MULTILINE):
        text = re.sub(r"^ {4}(\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
        text = re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)
    return text


def public():
    """Yield each module's name, and its public names with what they stand for."""
    seen = set()
    for module in map(import_module, MODULES):
        names = sorted(set(module.__all__) - seen, key=lambda name: (name.lower(), name))
        seen.update(names)
        yield module.__name__, [(name, getattr(module, name)) for name in names]


def page():
    lines = ["# API reference", "", "Generated from the docstrings by `make reference`."]
    for module, things in public():
        firsts = {name.lower(): name for name, _ in things}  # `Loop` and `loop` share an anchor
        lines += ["", f"## {module}", "", " · ".join(f"[{n}](#{a})" for a, n in firsts.items())]
        for name, thing in things:
            lines += ["", f"### {name}", "", "```text", heading(name, thing), "```", ""]
            lines.append(VALUES.get(name) or prose(thing))
            listed = list(members(thing)) if inspect.isclass(thing) else []
            lines += [""] * bool(listed)
            lines += [f"- `{n}` {' '.join(prose(m).split())}".rstrip() for n, m in listed]
    return "\n".join(lines) + "\n"


EXPORTED = {name for module in MODULES for name in import_module(module).__all__}
BUILT_IN = (ValueError, LookupError, TimeoutError)
NEVER_CONSTRUCTED = {
    "BatchSummary",
    "ChatApp",
    "Comparison",
    "CycleEstimate",
    "Estimate",
    "Evaluation",
    "FlowEvaluation",
    "FlowServer",
    "StoredRun",
    "CallInfo",
    "Loop",
    "Node",
    "RemoteFlow",
    "Rounds",
    "Run",
    "SQLStore",
    "State",
    "Tool",
    "Tuning",
}
# These are values, which cannot carry a docstring of their own.
VALUES = {
    "END": "The target of a route that chooses no branch and starts no pass.",
    "Context": "`user: Context[User]` gives a tool the call's `context=`, unseen by the model.",
    "Permission": "The type of a function that judges a `ToolCall`, for annotations.",
    "RUN_AGAIN": "The answer to an `OutcomeUnknown` that lets its step run again.",
    "Stopped": "The union of the `StoppedBy...` types, for annotations.",
}

if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
