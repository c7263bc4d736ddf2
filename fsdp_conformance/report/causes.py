"""Groups failing cases by their likely cause, so that one fault is one finding."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from fsdp_conformance.report.results import CaseResult, Report
from fsdp_conformance.report.standing import BROKEN, is_known
from fsdp_conformance.report.symptoms import LOUD, SILENT, by_cause, describe_cause, signature, symptom
from fsdp_conformance.report.text import count
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.spec.verdicts import Verdict

#: What cases have in common: features, or a clause or a suite. The empty one fits every case.
_Trait = tuple[str, ...]
_CLAUSE, _SUITE = "clause ", "suite "
#: A trait explains failures only if this part of the cases that have it fail, and at least two.
_LEAST_SHARE = 0.4
#: A few failures have nothing in common merely because few cases were run.
_LEAST_OF_EVERY_KIND = 20


@dataclass(frozen=True)
class CauseGroup:
    cause: str
    #: Silent ones first.
    cases: list[CaseResult]
    #: The cause is the reason in an expectations file, rather than inferred.
    known: bool = False

    @property
    def symptom(self) -> str:
        return symptom(self.cases[0])

    @property
    def clauses(self) -> list[str]:
        return list(dict.fromkeys(name for case in self.cases for name in case.clauses))


def findings(report: Report) -> list[CauseGroup]:
    """Silent ones first, and among equals those that fail the most cases."""
    parts = [part for case in report.cases for part in by_cause(case) if part.verdict in BROKEN]
    broken = sorted(parts, key=lambda case: symptom(case) != SILENT)
    by_reason, by_error, by_choices, rest = defaultdict(list), defaultdict(list), defaultdict(list), []
    for case in broken:
        if is_known(case):
            by_reason[case.expected_reason].append(case)
        elif case.causes:
            by_choices[describe_cause(case.causes[0])].append(case)
        elif case.verdict is Verdict.FAIL and symptom(case) == LOUD:
            by_error[signature(case)].append(case)
        else:
            rest.append(case)
    passing = [case for case in report.cases if case.verdict is Verdict.PASS]
    found = [CauseGroup(reason, cases, known=True) for reason, cases in by_reason.items()]
    found += [CauseGroup(f"raises {error}", cases) for error, cases in by_error.items()]
    found += [CauseGroup(f"programs with {choices}", cases) for choices, cases in by_choices.items()]
    found += _by_trait(rest, passing)
    return sorted(found, key=lambda finding: (finding.symptom != SILENT, -len(finding.cases)))


def _by_trait(failing: list[CaseResult], passing: list[CaseResult]) -> Iterator[CauseGroup]:
    """Takes the trait that best tells the failing cases from the passing ones, and goes on with the rest."""
    passes = Counter(trait for case in passing for trait in _traits(case))
    members: dict[_Trait, dict[str, CaseResult]] = defaultdict(dict)
    for case in failing:
        for trait in _traits(case):
            members[trait][case.id] = case

    def share(trait: _Trait) -> float:
        return len(members[trait]) / (len(members[trait]) + passes[trait] or 1)

    left = {case.id: case for case in failing}
    while candidates := [
        t
        for t in members
        if len(members[t]) >= (2 if t else _LEAST_OF_EVERY_KIND) and share(t) >= _LEAST_SHARE
    ]:
        best = max(candidates, key=lambda t: (len(members[t]) * share(t) ** 0.5, len(t) == 1, -len(t)))
        cases = list(members[best].values())
        yield CauseGroup(f"{_describe(best)}: {len(cases)} of {len(cases) + passes[best]} fail", cases)
        for case in cases:
            del left[case.id]
            for trait in _traits(case):
                del members[trait][case.id]
    by_clause = defaultdict(list)
    for case in left.values():
        by_clause[", ".join(case.clauses) or case.id].append(case)
    yield from (
        CauseGroup(f"{count(len(cases), 'case')} of {name}", cases) for name, cases in by_clause.items()
    )


def _traits(case: CaseResult) -> list[_Trait]:
    # The harness reads gradients wherever it can, so that feature says little about a case.
    features = sorted(set(case.features) - {Feature.FULL_GRADS.value})
    own = [(_CLAUSE + name,) for name in dict.fromkeys(case.clauses)]
    own += [(_SUITE + case.suite,)] if case.suite else []
    return [*combinations(features, 1), *own, *combinations(features, 2), *([()] if case.clauses else [])]


def _describe(trait: _Trait) -> str:
    if not trait:
        return "cases of every kind"
    return (
        f"cases of {trait[0]}"
        if trait[0].startswith((_CLAUSE, _SUITE))
        else f"cases with {' and '.join(trait)}"
    )
