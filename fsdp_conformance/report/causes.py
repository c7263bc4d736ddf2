"""Groups failing cases by their likely cause, so that one fault is one finding."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, product

from fsdp_conformance.report.evidence import describe_symptom, engine_lines, fingerprint, is_race
from fsdp_conformance.report.results import CaseResult, Report
from fsdp_conformance.report.standing import BROKEN, is_known
from fsdp_conformance.report.symptoms import LOUD, SILENT, by_cause, describe_cause, signature, symptom
from fsdp_conformance.report.text import count
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.spec.verdicts import Verdict

#: What cases have in common: features and a number of ranks, or a clause or a suite.
#: The empty one fits every case.
_Trait = tuple[str, ...]
_CLAUSE, _SUITE = "clause ", "suite "
#: A trait explains failures only if this part of the cases that have it fail, and at least two.
_LEAST_SHARE = 0.4
#: A few failures have nothing in common merely because few cases were run.
_LEAST_OF_EVERY_KIND = 20
_OPERATOR = re.compile(r"\baten[.:][\w.:]+")
#: A signature is cut at a fixed length, so a longer name of an operator leaves less of the rest.
_TELLING_START = 60
_ISSUE = re.compile(r"\b[\w.-]+/[\w.-]+#\d+")


@dataclass(frozen=True)
class CauseGroup:
    cause: str
    #: Silent ones first.
    cases: list[CaseResult]
    #: The cause is the reason in an expectations file, rather than inferred.
    known: bool = False
    #: The features that its cases have in common, if it was found by those.
    trait: _Trait | None = None

    @property
    def symptom(self) -> str:
        return symptom(self.cases[0])

    @property
    def clauses(self) -> list[str]:
        return list(dict.fromkeys(name for case in self.cases for name in case.clauses))

    @property
    def example(self) -> CaseResult:
        """The case that says most. A wrong gradient is nearer to its cause than a wrong output."""

        def value(case: CaseResult) -> tuple[object, ...]:
            difference = case.difference
            seen = (bool(difference.look), difference.what == "gradient") if difference else (False, False)
            lines = (bool(engine_lines(case)), bool(case.trail))
            return symptom(case) == self.symptom, *lines, *seen, -len(case.features)

        return max(self.cases, key=value)

    @property
    def headline(self) -> str:
        if self.known or self.cause.startswith("raises "):
            # Our own words for an error, unlike an exception's name, are a sentence already.
            return re.sub("^raises (?=the )", "", self.cause)
        return f"{describe_symptom(self.example)}, in {self.cause}"

    @property
    def misuse(self) -> str:
        """What the engine's manual says against doing this, if the expectations cite it."""
        return self.cases[0].misuse if all(case.misuse for case in self.cases) else ""

    @property
    def upstream(self) -> list[str]:
        """The issues that its reason names, as "owner/repository#123"."""
        return _ISSUE.findall(self.cause) if self.known else []


def findings(report: Report) -> list[CauseGroup]:
    """New ones first, then known bugs, then documented misuse. Of each, the silent and widespread lead."""
    parts = [part for case in report.cases for part in by_cause(case) if part.verdict in BROKEN]
    profiles = {clause.id: clause.profile for clause in report.clauses}
    broken = sorted((_trimmed(part, profiles) for part in parts), key=lambda case: symptom(case) != SILENT)
    passing = [case for case in report.cases if case.verdict is Verdict.PASS]
    by_reason = _grouped(filter(is_known, broken), lambda case: case.expected_reason)
    found = [CauseGroup(cases[0].expected_reason, cases, known=True) for cases in by_reason]
    # A wrong result, an exception and a rank that dies are never taken for one another.
    for cases in _grouped((case for case in broken if not is_known(case)), _manner):
        found += _by_error(cases) if _manner(cases[0]) == LOUD else _by_circumstance(cases, passing)
    return sorted(found, key=lambda f: (f.known, bool(f.misuse), f.symptom != SILENT, -len(f.cases)))


def _trimmed(case: CaseResult, profiles: dict[str, str]) -> CaseResult:
    """Without the features that play no part in its failure, and without their clauses."""
    clauses = [name for name in case.clauses if profiles.get(name) not in case.needless]
    features = [name for name in case.features if name not in case.needless]
    return replace(case, features=features, clauses=clauses, suite=case.suite * (clauses == case.clauses))


def _manner(case: CaseResult) -> str:
    return symptom(case) if case.verdict is Verdict.FAIL else "no ending"


def _grouped(cases: Iterable[CaseResult], key: Callable[[CaseResult], Hashable]) -> list[list[CaseResult]]:
    groups = defaultdict(list)
    for case in cases:
        groups[key(case)].append(case)
    return list(groups.values())


def _joined(
    groups: Iterable[CauseGroup], belongs: Callable[[CauseGroup, CauseGroup], bool]
) -> list[CauseGroup]:
    """Each group goes into the first earlier one that it `belongs` to."""
    result: list[CauseGroup] = []
    for group in groups:
        index = next((index for index, earlier in enumerate(result) if belongs(group, earlier)), None)
        if index is None:
            result.append(group)
        else:
            result[index] = replace(result[index], cases=result[index].cases + group.cases)
    return result


def _by_error(failing: list[CaseResult]) -> list[CauseGroup]:
    def raise_alike(one: CauseGroup, other: CauseGroup) -> bool:
        first, second = one.cases[0], other.cases[0]
        kinds = {signature(case).partition(":")[0] for case in (first, second)}
        is_same_way = len(kinds) == 1 or any(a.trail == b.trail != [] for a in one.cases for b in other.cases)
        at_one_line = bool(first.where) and first.where == second.where and is_same_way
        return at_one_line or _without_operator(first) == _without_operator(second)

    groups = sorted(_grouped(failing, signature), key=len, reverse=True)
    return _joined((CauseGroup(f"raises {signature(cases[0])}", cases) for cases in groups), raise_alike)


def _without_operator(case: CaseResult) -> str:
    """Each model meets a fault at an operator of its own."""
    text, found = _OPERATOR.subn("", signature(case))
    return text[:_TELLING_START] if found else text


def _by_circumstance(failing: list[CaseResult], passing: list[CaseResult]) -> list[CauseGroup]:
    written = list(_by_trait([case for case in failing if not case.causes], passing))
    by_choices = _grouped(
        (case for case in failing if case.causes), lambda case: describe_cause(case.causes[0])
    )
    generated = [
        CauseGroup(f"programs with {describe_cause(cases[0].causes[0])}", cases)
        for cases in sorted(by_choices, key=lambda cases: len(cases[0].causes[0].choices))
    ]
    return _joined([*written, *generated], _has_the_same_cause)


def _has_the_same_cause(group: CauseGroup, earlier: CauseGroup) -> bool:
    ours, theirs = group.example, earlier.example
    if (mark := fingerprint(ours)) is not None and mark == fingerprint(theirs):
        return True
    if not ours.causes or is_race(ours) != is_race(theirs):
        return False
    if earlier.trait is not None:
        return set(earlier.trait) <= {*ours.causes[0].features, *_sizes(ours.causes[0].world_size)}
    if not earlier.cases[0].causes:
        return False
    # One fault often has a cause for each value of a factor.
    factors = [
        {word.partition("=")[0] for word in each.cases[0].causes[0].choices} for each in (group, earlier)
    ]
    return factors[0] == factors[1] and describe_symptom(ours) == describe_symptom(theirs)


def _by_trait(failing: list[CaseResult], passing: list[CaseResult]) -> Iterator[CauseGroup]:
    """Takes the trait that best tells the failing cases from the passing ones, and goes on with the rest."""
    passes = Counter(trait for case in passing for trait in _traits(case)) if failing else Counter()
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
        cause = f"{_describe(best)}: {len(cases)} of {len(cases) + passes[best]} fail"
        yield CauseGroup(cause, cases, trait=best)
        for case in cases:
            del left[case.id]
            for trait in _traits(case):
                del members[trait][case.id]
    for cases in sorted(_grouped(left.values(), _subject), key=len, reverse=True):
        yield CauseGroup(f"{count(len(cases), 'case')} {_subject(cases[0])}", cases)


def _subject(case: CaseResult) -> str:
    if case.clauses or not case.needless:
        return f"of {', '.join(case.clauses) or case.id}"
    return f"with {' and '.join(_telling_features(case)) or 'no optional feature'}"


def _telling_features(case: CaseResult) -> list[str]:
    """The harness reads gradients wherever it can, so that feature says little about a case."""
    return sorted(set(case.features) - {Feature.FULL_GRADS.value})


def _sizes(world_size: int) -> list[str]:
    """Many faults cannot show on two ranks, and one rank often takes a path of its own."""
    return ["one rank"] if world_size == 1 else [f"{n} or more ranks" for n in (3, 4) if world_size >= n]


def _traits(case: CaseResult) -> list[_Trait]:
    features, sizes = _telling_features(case), _sizes(case.world_size)
    own = [(_CLAUSE + name,) for name in dict.fromkeys(case.clauses)]
    own += [(_SUITE + case.suite,)] if case.suite else []
    is_of_the_spec = bool(case.clauses or case.needless)
    pairs = [*combinations(features, 2), *product(features, sizes)]
    return [*combinations([*features, *sizes], 1), *own, *pairs, *[()] * is_of_the_spec]


def _describe(trait: _Trait) -> str:
    if not trait:
        return "cases of every kind"
    return (
        f"cases of {trait[0]}"
        if trait[0].startswith((_CLAUSE, _SUITE))
        else f"cases with {' and '.join(trait)}"
    )
