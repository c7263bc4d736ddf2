"""The result model as strict JSON data, and back."""

import math
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from fsdp_conformance.report.model import CaseResult, RankReport, Report, RunInfo
from fsdp_conformance.report.text import abridge, clip

#: These keep a rank that prints without end from making the report too large to open.
MAX_TEXT = 20_000
MAX_WARNINGS = 20

_field_types = cache(get_type_hints)


def to_json(value: Any) -> Any:
    """Plain data for any part of the model. NaN and the infinities become strings; long text is clipped."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str):
        return clip(value, MAX_TEXT).encode("utf-8", "backslashreplace").decode()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else _spell(value)
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {to_json(key): to_json(item) for key, item in value.items()}
    if is_dataclass(value):
        data = {field.name: getattr(value, field.name) for field in fields(value)}
        if isinstance(value, RankReport) and len(value.warnings) > MAX_WARNINGS:
            data["warnings"] = abridge(value.warnings, MAX_WARNINGS - 1)
        return {name: to_json(item) for name, item in data.items()}
    return value


def case_from_json(data: dict[str, Any]) -> CaseResult:
    return _build(CaseResult, data)


def run_from_json(data: dict[str, Any]) -> RunInfo:
    return _build(RunInfo, data)


def report_from_json(data: dict[str, Any]) -> Report:
    return _build(Report, data)


def _spell(number: float) -> str:
    if math.isnan(number):
        return "NaN"
    return "Infinity" if number > 0 else "-Infinity"


def _build(kind: Any, data: Any) -> Any:
    """An instance of the annotated type `kind`. Unknown keys are skipped: a later release may add some."""
    if data is None:
        return None
    origin = get_origin(kind)
    if origin is UnionType:
        return _build(get_args(kind)[0], data)
    if origin is list:
        (item_kind,) = get_args(kind)
        return [_build(item_kind, item) for item in data]
    if origin is dict:
        return {key: _build(get_args(kind)[1], item) for key, item in data.items()}
    if hasattr(kind, "__dataclass_fields__"):
        types = _field_types(kind)
        return kind(**{name: _build(types[name], item) for name, item in data.items() if name in types})
    return kind(data)
