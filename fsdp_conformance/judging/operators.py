"""Recognises an optimizer's step that fails for want of one operator, which would fail every case alike."""

import re
from collections.abc import Sequence
from dataclasses import replace
from traceback import FrameSummary

from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.spec.verdicts import Verdict

_OPERATOR = re.compile(r"\baten(?:\.|::)(\w+)")
_LACKS = re.compile(
    r"not (yet )?(implemented|supported|support)|unsupported|unimplemented|no implementation"
    r"|does not have a sharding strategy|multiple dispatch failed|could not run",
    re.IGNORECASE,
)
_WORDS = "the optimizer's step needs the operator"


def describe_missing_operator(error: BaseException, text: str, frames: Sequence[FrameSummary]) -> str:
    """Empty for any other exception."""
    operator = _OPERATOR.search(text)
    is_lacking = isinstance(error, NotImplementedError) or _LACKS.search(text)
    if not (operator and is_lacking and any("/torch/optim/" in frame.filename for frame in frames)):
        return ""
    is_batched = operator[1].startswith(("_foreach", "_fused"))
    otherwise = "" if is_batched else ", or declare Limit.FOREACH_STEPS_ONLY if they need foreach=True"
    return (
        f"{_WORDS} aten.{operator[1]}, which the engine's parameters or its device lack. Implement it for "
        f"them{otherwise}.\n{type(error).__name__}: {text}"
    )


def lacks_operator(result: CaseResult) -> bool:
    return result.verdict is Verdict.FAIL and result.message.startswith(_WORDS)


def excused_for_operator(result: CaseResult) -> CaseResult:
    """The cases about optimizers fail for it. Another case never got to its subject."""
    is_about_it = any(name.startswith("optimizer.") for name in result.clauses)
    if not lacks_operator(result) or is_about_it or result.causes or not result.suite:
        return result
    message = result.message.partition(". ")[0] + "; the optimizer suite fails for that"
    return replace(result, verdict=Verdict.NOT_RUN, message=message, silent=None, ranks=[], where="")
