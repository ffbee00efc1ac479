"""What JSON and `==` both pass over: unset fields, zones, subclasses, the order of a set.

The problem is that a value can come back from JSON equal and yet behave otherwise. The invariant
is that a replay hands on what the step returned, in all that the next step can see. So the value
is compared with its decoded copy part by part, and each difference is either stored as a patch or
refused. Storing every value in a format of our own would lose what validation gives: custom types,
and classes that gain a field while a run waits.

A patch that does not fit the decoded part is passed over, since the annotation may have changed.

A patch is an object for one part of a value. A *label* is a dict's key if that is text, and
otherwise the first 12 digits of the hash of a key or of a set's member.

    fields, items     the patches of the parts inside it, by field name and by index
    members, values   by label, those of a set's members or a dict's keys, and of a dict's values
    is                the scalar itself, such as 0 where the annotation gives 0.0
    class             `module:name` of a subclass of a built-in type, such as a `Counter`
    set, declared     a pydantic model's fields that were set; those that validation took for extras
    order             the labels, as the set or dict iterated
    zone, fold        a `ZoneInfo`'s key, [seconds, name] for a fixed offset, or null; and the fold
    maxlen, factory   a deque's bound; the name of a defaultdict's factory
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from dataclasses import fields
from datetime import datetime, time, timedelta, timezone
from enum import Enum
from typing import Any

from ...values.snapshot import SCALARS, is_pydantic_model, is_record, same
from .classes import class_name, loaded_class
from .sets import kind_of, label_of, ordered_set

Patch = dict[str, Any]

# A member of a family can be made from any other member.
_FAMILIES = ((str,), (int, float), (bytes, bytearray), (list,), (tuple,), (dict,), (set, frozenset))
_FACTORIES: dict[str | None, Any] = {None: None} | {
    kind.__name__: kind
    for kind in (list, dict, set, tuple, int, float, str, bool, deque, Counter, OrderedDict)
}


class Differs(Exception):
    """A part of a value does not come back as it was. It never quotes the part itself."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.path = ""

    def __str__(self) -> str:
        return f"{self.what} at {self.path}" if self.path else self.what


def patch_for(value: Any, back: Any, *, for_replay: bool = True) -> Patch:
    """Return what turns `back` into `value`. Only `for_replay` is an order kept that they share."""
    kind = kind_of(value)
    if kind in SCALARS:
        if same(value, back):
            return {}
        _require(value == back, value)
        return {"is": value}
    patch: Patch = {}
    if kind is not kind_of(back):
        _require(isinstance(back, _family(value)), value)
        patch["class"] = class_name(kind)
    if isinstance(value, Enum):
        _require(value == back, value)
        return patch
    if is_record(value):
        patch |= _record_patches(value, back, for_replay)
    elif isinstance(value, list | tuple | deque):
        _require(len(value) == len(back), value)
        pairs = zip(map(str, range(len(value))), value, back, strict=True)
        patch |= _parts("items", pairs, for_replay)
        if isinstance(value, deque) and value.maxlen != back.maxlen:
            patch["maxlen"] = value.maxlen
    elif isinstance(value, dict | set | frozenset):
        patch |= _member_patches(value, back, for_replay)
    elif kind in (datetime, time):
        _require(value.replace(tzinfo=None) == back.replace(tzinfo=None), value)
        if (_zone(value), value.fold) != (_zone(back), back.fold):
            patch |= {"zone": _zone(value), "fold": value.fold}
        return patch
    else:
        from decimal import Decimal

        _require(str(value) == str(back) if kind is Decimal else value == back, value)
    if "class" not in patch and (is_record(value) or _family(value)):
        _compare_attributes(value, back)
    return patch


def patched(back: Any, patch: Patch) -> Any:
    """The reverse of `patch_for`. It may change `back`."""
    if not patch:
        return back
    if "is" in patch:
        return patch["is"] if patch["is"] == back else back
    if is_record(back):
        return _patched_record(back, patch)
    if "zone" in patch and isinstance(back, datetime | time):
        return back.replace(tzinfo=_tzinfo(patch["zone"]), fold=patch["fold"])
    kind = type(back)
    if "class" in patch and (family := _family(back)):
        kind = loaded_class(patch["class"], *family)
        if kind is None:
            raise Differs(f"the class {patch['class']}, which is not imported")
    if isinstance(back, dict | set | frozenset):
        return _patched_members(back, kind, patch)
    if not isinstance(back, list | tuple | deque):
        return back if kind is type(back) else kind(back)
    items = [patched(item, patch.get("items", {}).get(str(n))) for n, item in enumerate(back)]
    if isinstance(back, deque):
        return kind(items, patch.get("maxlen", back.maxlen))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def _require(holds: object, value: Any) -> None:
    if not holds:
        raise Differs(f"a value of type {type(value).__name__}")


def _family(value: Any) -> tuple[type, ...]:
    return next((family for family in _FAMILIES if isinstance(value, family)), ())


def _parts(name: str, pairs: Iterable[tuple[str, Any, Any]], for_replay: bool) -> Patch:
    found: Patch = {}
    for label, value, back in pairs:
        try:
            if patch := patch_for(value, back, for_replay=for_replay):
                found[label] = patch
        except Differs as difference:
            step = {"fields": f".{label}", "items": f"[{label}]"}.get(name, "[...]")
            difference.path = step + difference.path
            raise
    return {name: found} if found else {}


def _fields(record: Any) -> dict[str, Any]:
    if not is_pydantic_model(record):
        return {field.name: getattr(record, field.name, None) for field in fields(record)}
    declared = {name: vars(record).get(name) for name in type(record).model_fields}
    return declared | (record.model_extra or {})


def _record_patches(value: Any, back: Any, for_replay: bool) -> Patch:
    ours = _fields(value)
    theirs = _fields(back)
    _require(ours.keys() == theirs.keys(), value)
    patch = _parts("fields", ((name, ours[name], theirs[name]) for name in ours), for_replay)
    # pydantic 2.12 can take an aliased field's name for an extra, as it does inside a deque.
    if is_pydantic_model(value) and (
        stray := set(back.model_extra or ()) - set(value.model_extra or ())
    ):
        patch["declared"] = sorted(stray)
    if is_pydantic_model(value) and value.model_fields_set != back.model_fields_set:
        patch["set"] = sorted(value.model_fields_set)
    return patch


def _patched_record(record: Any, patch: Patch) -> Any:
    values = _fields(record)
    extra = getattr(record, "model_extra", None) or {}
    for name in extra.keys() & patch.get("declared", ()):
        object.__setattr__(record, name, extra.pop(name))
    for name in values.keys() & patch.get("fields", {}):
        value = patched(values[name], patch["fields"][name])
        if name in extra:
            extra[name] = value
        else:
            object.__setattr__(record, name, value)
    if "set" in patch and is_pydantic_model(record):
        record.model_fields_set.clear()
        record.model_fields_set.update(values.keys() & patch["set"])
    return record


def _compare_attributes(value: Any, back: Any) -> None:
    """Refuse state beside the fields or items, unless making the copy has made it too."""
    ours = _attributes(value)
    theirs = _attributes(back)
    for name, item in ours.items():
        other = theirs.get(name, Differs)
        bases = type(item).__mro__[:-1]
        is_opaque = not any("__eq__" in vars(base) for base in bases)  # such as a lock
        if not (type(item) is type(other) and (is_opaque or item == other)):
            raise Differs(f"the attribute {name!r} of a {type(value).__name__}")


def _attributes(value: Any) -> dict[str, Any]:
    if kind_of(value) is not type(value):
        return {}
    known = _fields(value) if is_record(value) else ()
    own = getattr(value, "__dict__", {}) | (getattr(value, "__pydantic_private__", None) or {})
    return {
        name: item
        for name, item in own.items()
        if name not in known
        and not name.startswith("__")
        and not hasattr(getattr(type(value), name, None), "attrname")  # a cached property
    }


def _label(member: Any, holder: Any) -> str:
    return member if type(member) is str and isinstance(holder, dict) else label_of(member)


def _member_patches(value: Any, back: Any, for_replay: bool) -> Patch:
    """Compare the members of sets, or the keys and values of dicts."""
    _require(len(value) == len(back), value)
    equal = {each: each for each in back}
    labels = {each: _label(each, back) for each in back}
    alike = {label: each for each, label in labels.items()}  # an ambiguous time equals no copy
    pairs = []
    for member in value:
        counterpart = (
            equal[member] if member in equal else alike.get(_label(member, value), Differs)
        )
        _require(counterpart in labels, member)
        pairs.append((labels[counterpart], member, counterpart))
    patch = _parts("members", pairs, for_replay)
    order = [label for label, _, _ in pairs]
    varies = for_replay and len(order) > 1 and not isinstance(value, dict)
    if varies or order != list(labels.values()):
        patch["order"] = order
    if isinstance(value, dict):
        patch |= _parts("values", ((n, value[a], back[b]) for n, a, b in pairs), for_replay)
    if isinstance(value, defaultdict):
        factory = value.default_factory
        if factory is not getattr(back, "default_factory", Differs):
            patch["factory"] = name = getattr(factory, "__name__", None)
            if _FACTORIES.get(name, Differs) is not factory:
                raise Differs("a defaultdict whose factory is no built-in class")
    return patch


def _patched_members(back: Any, kind: Any, patch: Patch) -> Any:
    places = {label: place for place, label in enumerate(patch.get("order", ()))}
    pairs = [(_label(each, back), each) for each in back]
    pairs.sort(key=lambda pair: places.get(pair[0], len(places)))
    keys = pairs if isinstance(back, dict) else []  # looked up before a patch can change them
    values = [patched(back[key], patch.get("values", {}).get(label)) for label, key in keys]
    members = [patched(each, patch.get("members", {}).get(label)) for label, each in pairs]
    if not isinstance(back, dict):
        return ordered_set(kind, members)
    items = dict(zip(members, values, strict=True))
    if not issubclass(kind, defaultdict):
        return kind(items)
    usual = getattr(back, "default_factory", None)
    return kind(_FACTORIES[patch["factory"]] if "factory" in patch else usual, items)


def _zone(moment: datetime | time) -> Any:
    """Return a zone's key, or a fixed zone's offset in seconds and its name."""
    from zoneinfo import ZoneInfo

    if (zone := moment.tzinfo) is None:
        return None
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key
    if (offset := zone.utcoffset(None)) is None:
        raise Differs(f"a time zone of type {type(zone).__name__}, which is no ZoneInfo")
    is_parsed = type(zone).__name__ == "TzInfo"  # pydantic's, which every decoded time has
    return [offset.total_seconds(), *(() if is_parsed else [zone.tzname(None)])]


def _tzinfo(zone: Any) -> Any:
    from zoneinfo import ZoneInfo

    if not isinstance(zone, list):
        return zone and ZoneInfo(zone)
    offset = timedelta(seconds=zone[0])
    name = zone[1:]
    return timezone(offset) if name in ([], [str(timezone(offset))]) else timezone(offset, *name)
