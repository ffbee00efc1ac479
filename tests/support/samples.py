"""Running the Python samples of a page of the docs.

A page's blocks share one namespace. A comment `# prints: text` asserts that its block printed
that text. Models that a sample names are replaced with one that answers anything.
"""

import ast
import asyncio
import inspect
import json
import re
import sys
import types

import pytest

from loopwright.testing import ScriptedModel, override_model
from tests.support.services import empty_database

BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
FILLERS = {"string": "text", "integer": 1, "number": 1.0, "boolean": True, "array": []}


def instance_of(schema, definitions):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if "anyOf" in schema:
        return instance_of(schema["anyOf"][0], definitions)
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type") == "object":
        fields = schema.get("properties", {}).items()
        return {name: instance_of(field, definitions) for name, field in fields}
    return FILLERS.get(schema.get("type"))


def answer_anything(request):
    schema = request.output_schema
    return json.dumps(instance_of(schema, schema.get("$defs", {}))) if schema else "A reply."


def anchor(heading):
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def needs(text):
    """Return the marks of a page whose first line says what it needs: <!-- tests: services -->."""
    marker = re.match(r"<!-- tests: (\w+) -->", text)
    return [getattr(pytest.mark, marker[1])] if marker else []


def run_samples(name, text, monkeypatch, capsys):
    """Run a page's samples, and return the errors by the anchor of the section that has each."""
    if text.startswith("<!-- tests: services -->"):  # two pages may use one run id
        monkeypatch.setenv("DATABASE_URL", empty_database())
    module = types.ModuleType("sample")
    monkeypatch.setitem(sys.modules, "sample", module)
    model = ScriptedModel(answer_anything, price=(1, 1))
    errors = {}
    with (
        override_model(model, where=lambda own: not isinstance(own, ScriptedModel)),
        asyncio.Runner() as runner,
    ):
        for block in BLOCK.finditer(text):
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            try:
                outcome = eval(
                    compile(source, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module)
                )
                if inspect.iscoroutine(outcome):
                    runner.run(outcome)
                printed = capsys.readouterr().out
                for expected in re.findall(r"# prints: (.*)", block[1]):
                    assert expected in printed, f"{expected!r} is not in {printed!r}"
            except Exception as error:
                section = HEADING.findall(BLOCK.sub("", text[: block.start()]))[-1]
                errors.setdefault(anchor(section), error)
    return errors
