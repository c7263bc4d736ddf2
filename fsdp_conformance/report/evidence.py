"""What a failure looks like in words, and which lines of the engine it points to."""

import re

from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.report.symptoms import signature
from fsdp_conformance.report.text import one_line
from fsdp_conformance.spec.difference import Difference
from fsdp_conformance.spec.verdicts import Verdict

_RACE = re.compile(r"race\(s\) on rank \d+:\n([^:]+):.*\n  first: .* at (.*)\n  second: .* at (.*)")
_DISAGREEMENT = re.compile(r"disagree about .* in full_(grads|state)")
#: What unittest says of two values, which tells nothing without the case's source.
_BARE_ASSERTION = re.compile(r"AssertionError: (\w+ differ:|Items in the |[^a-z]*(not|!=)|True |False )")
_HARNESS = re.compile(r"/(fsdp_conformance|suites)/|^\w+ in the backward pass|^a thread")
_TENSORS = {"update of": "weight update"}
_NOUNS = ("weight", "update", "gradient", "output", "state", "shard", "buffer", "norm")


def engine_lines(case: CaseResult) -> list[str]:
    """The two lines that race, or those that led to the exception or wrong tensor, the latest first."""
    if race := _RACE.search(case.message):
        lines = [line for line in dict.fromkeys(race.groups()[1:]) if not _HARNESS.search(line)]
    else:
        lines = case.difference.writers if case.difference else [case.where, *case.trail] * bool(case.where)
    return [line.rpartition("-packages/")[2] for line in lines]


def describe_lines(case: CaseResult) -> str:
    if not (lines := engine_lines(case)):
        return ""
    if is_race(case):
        return f"races at {' and '.join(lines)}"
    if case.verdict is Verdict.TIMEOUT:
        return f"stuck at {lines[0]}"
    earlier = f"; before that at {', '.join(lines[1:])}" if lines[1:] else ""
    return f"{'last written' if case.difference else 'raised'} at {lines[0]}{earlier}"


def is_race(case: CaseResult) -> bool:
    return bool(_RACE.search(case.message))


def describe_symptom(case: CaseResult) -> str:
    """With none of the figures that differ between the cases of one fault."""
    if case.verdict is Verdict.TIMEOUT:
        return "ranks hang"
    if case.verdict is Verdict.CRASH:
        return re.sub(r"^rank \d+", "a rank", case.message.partition("\n")[0].partition(";")[0])
    if race := _RACE.search(case.message):
        return f"a race between streams ({race[1]})"
    if disagreement := _DISAGREEMENT.search(case.message):
        return f"ranks hold different {'gradients' if disagreement[1] == 'grads' else 'weights'}"
    if case.difference and case.difference.what in case.message:
        return f"the {_tensor_in_words(case.difference)} is {case.difference.look or 'wrong'}"
    if _BARE_ASSERTION.match(case.message):
        name = case.id.rpartition("::")[2].removeprefix("test_")
        words = case.message.rpartition(" : ")[2] if " : " in case.message else name.replace("_", " ")
        return f'the check "{one_line(words)}" fails'
    return signature(case)


def _tensor_in_words(difference: Difference) -> str:
    """`what` is whatever a case puts before a tensor's name: a noun, or words such as "loaded"."""
    what = _TENSORS.get(difference.what, difference.what).removesuffix(" of")
    if what.endswith(_NOUNS):
        return what
    if what.endswith(","):
        return f"{difference.tensor} {what[:-1]}"
    return f"{what} {difference.tensor}".removeprefix("the ")


def fingerprint(case: CaseResult) -> tuple[str, ...] | None:
    """What only failures with one cause are likely to share. `None` if the failure could have any cause."""
    functions = [re.sub(r":\d+ in ", " ", line) for line in engine_lines(case)]
    if case.verdict is Verdict.TIMEOUT:
        return ("hang", *functions) if functions else None
    if case.verdict is not Verdict.FAIL or _DISAGREEMENT.search(case.message):
        return None
    if is_race(case):
        return ("race", *functions) if functions else None
    if case.difference:
        look = case.difference.look
        return (look, *functions[:1]) if look and (functions or look != "all zeros") else None
    return (signature(case),)
