"""The result model as strict JSON data, back again, and as a JSON Schema."""

import json
import math
from typing import Any, TypeVar

import msgspec

from fsdp_conformance.report.results import SCHEMA_VERSION, Report
from fsdp_conformance.report.text import MAX_TEXT, abridge, clip
from fsdp_conformance.spec.difference import Measure

T = TypeVar("T")

#: Like `MAX_TEXT`, for a rank that warns without end.
MAX_WARNINGS = 20

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def to_json(value: Any) -> Any:
    """Plain data for any part of the model. NaN and the infinities become strings; long text is clipped."""
    return _storable(msgspec.to_builtins(value, enc_hook=float))


def from_json(kind: type[T], data: Any) -> T:
    """Raises `msgspec.ValidationError`. Unknown keys are skipped: a later release may add some."""
    return msgspec.convert(data, kind, dec_hook=_measure)


def schema_text() -> str:
    """The JSON Schema of `report.json`."""
    measure = {"anyOf": [{"type": "number"}, {"enum": list(_NOT_FINITE)}]}
    parts = msgspec.json.schema(Report, schema_hook=lambda _: measure)["$defs"]
    top = parts.pop("Report")
    top["required"].append("schema")
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    title = f"fsdp-conformance report, schema {SCHEMA_VERSION}"
    return json.dumps(head | top | {"title": title, "$defs": parts}, indent=2) + "\n"


def _storable(data: Any) -> Any:
    if isinstance(data, str):
        return clip(data, MAX_TEXT).encode("utf-8", "backslashreplace").decode()
    if isinstance(data, float) and not math.isfinite(data):
        return json.dumps(data)
    if isinstance(data, list | tuple):
        return [_storable(item) for item in data]
    if isinstance(data, dict):
        if len(data.get("warnings", ())) > MAX_WARNINGS:
            data["warnings"] = abridge(data["warnings"], MAX_WARNINGS - 1)
        return {_storable(key): _storable(item) for key, item in data.items()}
    return data


def _measure(_: type, value: Any) -> Measure:
    if type(value) not in (int, float) and value not in _NOT_FINITE:
        raise TypeError("Expected `float`")
    return Measure(value)
