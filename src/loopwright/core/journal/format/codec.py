"""Values to JSON and back, by the annotations of the step that made them.

A stored value has these fields:

    value     the JSON, without what `shared` lists
    form      `typed` if the annotation decodes it; the name of one of our classes, such as
              `Verdict` or `Message`; `pieces` for a list of texts, pictures and files, in which a
              file is an object with a `name`; or `part` for the index of a part that a flow chose
    hint      for plain JSON, a CRC-32 of the annotation without module names. If that has changed,
              the value is validated
    shared    a list of [path, source, side]: the list, text or dict at `source` in the step's
              input goes at the `start` or the `end` of the one at `path`
    binary    the paths in `value` whose text is bytes in base64
    patches   what to change in the decoded value to make it the step's own
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, Any

from ...values.approval import Allow, Deny
from ...values.cached import cached_property
from ...values.hints import return_hint
from ...values.messages import File, Image, Message, ToolCall
from ...values.snapshot import SCALARS, snapshot
from ...values.verdict import Review, Verdict
from .deltas import Path, pack, unpack

# Our own values need no annotation. The table is fixed, so no stored name is ever imported.
_OWN = {
    kind.__name__: kind for kind in (Verdict, Review, Allow, Deny, Message, ToolCall, Image, File)
}
_PIECES = "pieces"  # a list of texts, pictures and files, as a model agent takes
_NO_FLOATS = SCALARS - {float}
_INCIDENTAL = (
    r"\b[A-Za-z_]\w*\.|<locals>\.| at 0x\w+"  # a script's classes move when it is imported
)


class Unstorable(Exception):
    """A value would not come back as it is, or no longer fits its type."""


class Codec:
    """Stores the values of one type, which is looked up only when a store first needs it."""

    def __init__(self, find_hint: Callable[[], Any]) -> None:
        self._find_hint = find_hint

    @classmethod
    def returned_by(cls, function: Any) -> Codec:
        return cls(partial(return_hint, function))

    @staticmethod
    def converting(to_json: Callable[[Any], Any], from_json: Callable[[Any], Any]) -> Codec:
        """Return a codec for the library's own effects, which know their JSON form."""
        return _Converting(to_json, from_json)

    @cached_property
    def hint(self) -> Any:
        return self._find_hint()

    @cached_property
    def _label(self) -> int:
        from zlib import crc32

        return 0 if self.hint is Any else crc32(re.sub(_INCIDENTAL, "", repr(self.hint)).encode())

    @cached_property
    def _adapter(self) -> Any:
        return adapter_for(self.hint)

    def encode(self, value: Any, given: Any) -> tuple[dict[str, Any], Any]:
        """Return an entry's fields, from which a replay makes the same value, and the value."""
        fields: dict[str, Any] = {}
        rest, shared = pack(value, given)
        if is_plain(rest):
            if self._label:
                fields["hint"] = self._label
        else:
            own = _own_form(value)
            if own or self.hint is not Any:
                fields["form"] = own or "typed"
            adapter = _own_adapter(own) if own else self._adapter
            tree, more = self._round_trip(adapter, value)
            fields |= more
            rest, shared = pack(tree, given)
        fields["value"] = rest
        if shared:
            fields["shared"] = shared
        return fields, value

    def _round_trip(self, adapter: Any, value: Any) -> tuple[Any, dict[str, Any]]:
        """Return a value's JSON and what else it takes, having made the value again from them."""
        from .binary import with_bytes
        from .patches import Differs, patch_for, patched

        what = "it"
        for dump in (_as_json, _as_json_with_bytes):
            binary: list[Path] = []
            try:
                if not is_plain(tree := dump(adapter, value, binary)):
                    break
                if dump is _as_json_with_bytes and not binary:
                    break
                back = _validate(adapter, with_bytes(snapshot(tree), binary))
                patches = patch_for(value, back)
                if not (patches and patch_for(value, patched(back, patches), for_replay=False)):
                    more = {"binary": binary, "patches": patches}
                    return tree, {name: part for name, part in more.items() if part}
            except Differs as difference:
                what = str(difference)
            except Exception:
                continue  # pydantic's message would quote the value, which may be a secret
        known = (
            "it has no annotation" if self.hint is Any else f"its type is given as {self.hint!r}"
        )
        subject = f"a value of type {type(value).__name__}"
        part = "" if what in ("it", subject) else f" (because of {what})"
        raise Unstorable(
            f"{subject} would not come back equal from JSON{part}, and "
            f"{known}. Use plain JSON values, or annotate it with its exact type: one that "
            "pydantic can validate, and that is defined at the top of a module"
        )

    def decode(self, entry: dict[str, Any], given: Any) -> Any:
        tree = entry["value"]
        if "shared" in entry:
            tree = unpack(tree, entry["shared"], given)
        if "binary" in entry:
            from .binary import with_bytes

            tree = with_bytes(tree, entry["binary"])
        is_as_recorded = "form" not in entry and entry.get("hint", 0) == self._label
        value = tree if is_as_recorded else self._validated(tree, entry)
        if "patches" not in entry:
            return value
        from .patches import Differs, patched

        try:
            return patched(value, entry["patches"])
        except (Differs, LookupError, TypeError, ValueError) as problem:
            cause = problem if isinstance(problem, Differs) else "a class or zone that has changed"
            raise Unstorable(f"its recorded value needs {cause}") from None

    def _validated(self, tree: Any, entry: dict[str, Any]) -> Any:
        form = entry.get("form")
        if form is None and self.hint is Any:
            return tree
        if form == "typed" and self.hint is Any:
            raise Unstorable("its recorded value needs the annotation that it was written with")
        own = form if form in _OWN or form == _PIECES else ""
        try:
            value = _validate(_own_adapter(own) if own else self._adapter, tree)
        except ValueError as error:
            raise Unstorable(
                f"its recorded value is no longer a valid {self.hint!r} ({complaints(error)})"
            ) from None
        # A recorded 0 must not become 0.0, which later steps would take for another message.
        return tree if form is None and is_plain(value) and value == tree else value


class _Converting(Codec):
    hint = Any  # set here, because one is made for each request and each tool call
    _label = 0

    def __init__(self, to_json: Callable[[Any], Any], from_json: Callable[[Any], Any]) -> None:
        self._to_json = to_json
        self._from_json = from_json

    def encode(self, value: Any, given: Any) -> tuple[dict[str, Any], Any]:
        return super().encode(self._to_json(value), given)[0], value

    def decode(self, entry: dict[str, Any], given: Any) -> Any:
        return self._from_json(super().decode(entry, given))


PLAIN = Codec(lambda: Any)


def is_plain(value: Any, depth: int = 0) -> bool:
    """Say whether JSON gives back exactly this."""
    kind = type(value)
    if kind in SCALARS:
        return kind is not float or math.isfinite(value)
    if depth > 100 or not (kind is list or (kind is dict and {str}.issuperset(map(type, value)))):
        return False
    items = value if kind is list else value.values()
    if not _NO_FLOATS.issuperset(map(type, items)):
        for item in items:
            if type(item) not in _NO_FLOATS and not is_plain(item, depth + 1):
                return False
    return True


def _own_form(value: Any) -> str:
    """Return the form in which a value is stored with no annotation, or nothing if it has none."""
    if type(value) is list and {str, Image, File}.issuperset(map(type, value)):
        return _PIECES
    return type(value).__name__ if _OWN.get(type(value).__name__) is type(value) else ""


@cache
def _own_adapter(form: str) -> Any:
    from pydantic import Discriminator, Tag, TypeAdapter

    if form != _PIECES:
        return TypeAdapter(_OWN[form])
    piece = (
        Annotated[str, Tag("str")] | Annotated[Image, Tag("Image")] | Annotated[File, Tag("File")]
    )
    return TypeAdapter(list[Annotated[piece, Discriminator(_kind_of_piece)]])


def _kind_of_piece(piece: Any) -> str:
    if isinstance(piece, dict):
        return "File" if "name" in piece else "Image"
    return type(piece).__name__


def adapter_for(hint: Any) -> Any:
    """Return pydantic's adapter for a type, or the one for `Any` if it has none."""
    from pydantic import PydanticUserError, TypeAdapter

    if any(hint is own for own in _OWN.values()):
        return _own_adapter(hint.__name__)
    try:
        return TypeAdapter(hint)
    except PydanticUserError:
        return TypeAdapter(Any)


def _as_json(adapter: Any, value: Any, binary: list[Path]) -> Any:
    tree = adapter.dump_python(value, mode="json", round_trip=True, warnings=False)
    # A score can be infinite, which JSON cannot say. pydantic reads it back from the text.
    if isinstance(value, Verdict) and value.score in (math.inf, -math.inf):
        return tree | {"score": str(float(value.score or 0))}
    return tree


def _as_json_with_bytes(adapter: Any, value: Any, binary: list[Path]) -> Any:
    from .binary import without_bytes

    return without_bytes(adapter.dump_python(value, round_trip=True, warnings=False), [], binary)


def _validate(adapter: Any, tree: Any) -> Any:
    return adapter.validate_python(tree, strict=False, by_name=True)


def complaints(error: ValueError) -> str:
    """Return what pydantic objects to, without the values themselves."""
    if not hasattr(error, "errors"):
        return str(error)
    found = error.errors()[:3]
    return "; ".join(" ".join([*(f"{at}:" for at in e["loc"]), e["msg"]]) for e in found)
