"""Joining the reports of one job that was split over several runners."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fsdp_conformance.report.results import CaseResult, Report, RunInfo
from fsdp_conformance.report.standing import BROKEN, absent_cases
from fsdp_conformance.report.storage import read_report
from fsdp_conformance.report.text import one_line
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.verdicts import Verdict

# Of two results for one case the earlier here stays: a retry must not hide a failure.
_KEPT_FIRST = (
    Verdict.ERROR,
    *BROKEN,
    Verdict.WARN,
    Verdict.REFUSED,
    Verdict.PASS,
    Verdict.UNSUPPORTED,
    Verdict.NOT_RUN,
)


def read_merged(paths: Sequence[str | Path]) -> Report:
    """The reports at `paths` as one. They must come from the same implementation, software and device."""
    reports = [read_report(path) for path in paths]
    for path, report in zip(paths[1:], reports[1:], strict=True):
        if mismatch := _mismatch(reports[0], report):
            raise SetupError(
                f"{paths[0]} and {path} are not parts of one job: {one_line(mismatch, 400)}. "
                "Use `compare` for different runs."
            )
    return reports[0] if len(reports) == 1 else _merge(reports)


def _identity(run: RunInfo) -> dict[str, object]:
    return {
        "implementation": run.implementation,
        "implementation version": run.implementation_version,
        "digest of the implementation's source": run.source or "unknown",
        "strength": "3" if run.strength > 2 else "1 or 2",
        "spec version": run.spec_version,
        "device": run.device,
        "backend": run.backend,
        "seed": run.seed,
        "model": run.model or "the bundled one",
        "choice of --fsdp-with": run.given_choices or "none",
        "command": run.script or "run",
        **{f"{name} version": version for name, version in run.versions.items() if name != "python"},
    }


def _mismatch(first: Report, second: Report) -> str | None:
    ours, theirs = _identity(first.run), _identity(second.run)
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            return f"the {name} is {ours.get(name)} in one and {theirs.get(name)} in the other"
    if features := set(first.run.features) ^ set(second.run.features):
        return f"only one claims {min(features)}"
    if cases := first.catalog.keys() ^ second.catalog.keys():
        return f"only one had {min(cases)} installed"
    return None


def _merge(reports: list[Report]) -> Report:
    cases: dict[str, CaseResult] = {}
    for report in reports:
        for case in report.cases:
            cases[case.id] = min(cases.get(case.id, case), case, key=lambda c: _KEPT_FIRST.index(c.verdict))
    merged = Report(
        run=_merge_runs([report.run for report in reports]),
        cases=list(cases.values()),
        clauses=list({clause.id: clause for report in reports for clause in report.clauses}.values()),
        catalog=reports[0].catalog,
        newer_cases=reports[0].newer_cases,
        own=list(dict.fromkeys(name for report in reports for name in report.own)),
    )
    if not absent_cases(merged):
        merged.run.selection = []
    return merged


def _merge_runs(runs: list[RunInfo]) -> RunInfo:
    """One run that is no better than any of its parts."""

    def joined(values: list[str]) -> str:
        return "; ".join(dict.fromkeys(filter(None, values)))

    requests = [run.device_requested for run in runs]
    return replace(
        runs[0],
        device_requested=next(
            (name for name in requests if name not in ("auto", runs[0].device)), requests[0]
        ),
        device_name=joined([run.device_name for run in runs]),
        device_count=min(run.device_count for run in runs),
        nodes=min(run.nodes for run in runs),
        started=min(run.started for run in runs),
        seconds=sum(run.seconds for run in runs),
        devices_shared=any(run.devices_shared for run in runs),
        shared_backend=joined([run.shared_backend for run in runs]),
        cuda_redirected=any(run.cuda_redirected for run in runs),
        isolated=all(run.isolated for run in runs),
        selection=list(dict.fromkeys(part for run in runs for part in run.selection)),
        interrupted=joined([run.interrupted for run in runs]),
        expectations=joined([run.expectations for run in runs]),
    )
