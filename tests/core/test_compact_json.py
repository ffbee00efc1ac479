"""The encoder of journals and hashes writes exactly what the standard library's does."""

import json

import pytest

from loopwright.core.values.compact_json import compact_encoder
from loopwright.core.values.traits import Shape

VALUES = [
    None,
    'é \ud800 \0 "quoted" 🙂',
    [1, 2**80, -0.0, 1e-7, True, (1, 2), Shape.LOOP],
    {"b": {"z": [], "y": {}}, "a": 1.5},
    {2: "a number as a key", 1: float("inf")},
]


@pytest.mark.parametrize("sort_keys", [False, True])
@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_it_writes_what_json_dumps_does(value, sort_keys):
    expected = json.dumps(value, separators=(",", ":"), sort_keys=sort_keys)
    assert compact_encoder(sort_keys=sort_keys)(value) == expected


def test_it_refuses_what_json_dumps_does_and_goes_on_working():
    dump = compact_encoder(allow_nan=False)
    held = []
    held.append(held)
    with pytest.raises(ValueError, match="holds itself"):
        dump(held)
    with pytest.raises(ValueError, match="not JSON compliant"):
        dump([float("nan")])
    held[0] = object()
    with pytest.raises(TypeError):
        dump(held)
    held[0] = 1
    assert dump(held) == "[1]"
