"""How a failure shows: silently or loudly, and with which words."""

import re
import textwrap
from dataclasses import replace

from fsdp_conformance.report.results import CaseResult, Cause
from fsdp_conformance.spec.verdicts import Verdict

SILENT, LOUD = "silent", "loud"
MEANINGS = {SILENT: "a wrong result, and no error", LOUD: "an error or a hang"}
#: The cause of a generated program that fails with no choice at all.
SIMPLEST = "nothing"

_EXCEPTION = re.compile(r"\b(?!AssertionError)[A-Z]\w*(Error|Exception): ")
_COMPARED = re.compile("differs from the oracle|is not bit for bit")
_PREFACE = re.compile(r"^(only ranks? [\d, ]+ raised|no refusal, [^:]*): ")
_VARYING = re.compile(r"0x\w+|(?<![A-Za-z_\d])-?\d[\d.,]*(e[-+]?\d+)?|\b(nan|inf)\b")


def symptom(case: CaseResult) -> str:
    """Empty for a case that shows no fault."""
    if case.verdict in (Verdict.TIMEOUT, Verdict.CRASH):
        return LOUD
    if case.verdict not in (Verdict.FAIL, Verdict.WARN):
        return ""
    silent = case.silent
    if silent is None:  # the first release did not record it
        silent = case.difference is not None or not _EXCEPTION.search(case.message.partition("\n")[0])
    return SILENT if silent else LOUD


def is_undeclared(case: CaseResult) -> bool:
    return case.verdict is Verdict.REFUSED and not case.declared


def label(case: CaseResult) -> str:
    return "undeclared refusal" if is_undeclared(case) else case.verdict.value


def signature(case: CaseResult) -> str:
    """The start of its message as a pattern, with `*` for the numbers that differ from run to run."""
    if (
        case.difference is not None
        and case.difference.what in case.message
        and _COMPARED.search(case.message)
    ):
        # Which tensor is the first to differ depends on the seed and the device.
        return f"{case.difference.what}*{'differs' if case.difference.tolerance else 'bit for bit'}"
    line = _PREFACE.sub("", case.message.strip().partition("\n")[0])
    pattern = re.sub(r"\*[\W]*\*", "*", _VARYING.sub("*", line[:400]))
    return (textwrap.wrap(pattern, 100, break_on_hyphens=False) or [""])[0].strip("* ")


def describe_cause(cause: Cause) -> str:
    return " ".join(cause.choices) or SIMPLEST


def by_cause(case: CaseResult) -> list[CaseResult]:
    """`case` once for each of its causes, as if that were its only one."""
    return [
        replace(
            case,
            verdict=cause.verdict,
            message=cause.message,
            silent=cause.silent,
            declared=cause.declared,
            difference=cause.difference,
            expected=[cause.verdict] if cause.expected_reason else case.expected,
            expected_reason=cause.expected_reason or case.expected_reason,
            where=cause.where,
            trail=cause.trail,
            misuse=cause.misuse or (case.misuse if not cause.expected_reason else ""),
            causes=[cause],
        )
        for cause in case.causes
    ] or [case]
