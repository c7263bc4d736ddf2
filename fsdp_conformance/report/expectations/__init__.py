"""Files of known verdicts: their entries, parsing, the rules that apply them, and updating."""

from fsdp_conformance.report.expectations.rules import (
    Expectations,
    load_expectations,
    objected_ids,
    objection,
)

__all__ = ["Expectations", "load_expectations", "objected_ids", "objection"]
