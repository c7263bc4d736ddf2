"""Judges the chosen mutants, which a case must catch, and the correct variants, which none may flag."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fsdp_conformance.adapters.namespace import torch_has
from fsdp_conformance.authoring.description import Case
from fsdp_conformance.mutants.bench import CATCHES, Bench, breadth_first, gist
from fsdp_conformance.mutants.catalog import Mutant
from fsdp_conformance.programs.factors import CHOICES
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.spec.verdicts import Verdict


@dataclass(frozen=True)
class MutantResult:
    #: caught, survived, not-run or left-out for a mutant; accepted or flagged for a variant.
    outcome: str
    detail: str


def hunt(bench: Bench, mutant: Mutant, cases: Sequence[Case]) -> MutantResult:
    """Run the cases of the mutant's clause until one catches it."""
    own = [case for case in cases if mutant.clause in (clause.id for clause in case.clauses)]
    if own and all(case.lacks for case in own):
        return MutantResult("left-out", f"its cases need {own[0].lacks}")
    for choice in filter(None, map(CHOICES.get, mutant.hint.split())):
        if choice.since and not torch_has(choice.since):
            return MutantResult("left-out", f"its programs need {choice.since}")
    own = [case for case in own if not case.lacks]
    missed: list[CaseResult] = []
    for case in breadth_first(own, mutant.hint):
        result = bench.run(mutant.adapter, case)
        if result.verdict not in CATCHES:
            missed.append(result)
        elif bench.unmutated_passes(case):
            return MutantResult("caught", f"{case.id} ({gist(result)})")
    if missed and not any(result.verdict.is_judged for result in missed):
        return MutantResult("not-run", gist(missed[0]))
    detail = f"{len(missed)} case(s) of {mutant.clause} miss it"
    if blind := len(own) - len(missed):
        detail += f", and {blind} fail without it too"
    return MutantResult("survived", detail)


def vet(bench: Bench, variant: Mutant, cases: Sequence[Case], advance: Callable[[], None]) -> MutantResult:
    """Run every case. A variant may miss a SHOULD, and nothing else."""
    results = []
    for done, case in enumerate(cases, start=1):
        results.append(bench.run(variant.adapter, case, cases[done:]))
        advance()
    if flags := [result for result in results if result.verdict.is_failure]:
        return MutantResult("flagged", "\n".join(f"{result.id} ({gist(result)})" for result in flags))
    judged = sum(result.verdict.is_judged for result in results)
    warned = sum(result.verdict is Verdict.WARN for result in results)
    outcome = "accepted" if judged else "not-run"
    return MutantResult(outcome, f"{judged} of {len(results)} cases judged it, {warned} with a warning")
