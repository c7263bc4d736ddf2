"""Several reports side by side: a matrix of clauses, and what changed between runs of one implementation."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum

from fsdp_conformance.report.causes import findings
from fsdp_conformance.report.render.terminal import table
from fsdp_conformance.report.results import ClauseInfo, Report, RunInfo
from fsdp_conformance.report.standing import (
    BROKEN,
    ClauseStanding,
    ProfileStanding,
    Status,
    describe_tally,
    profile_standings,
)
from fsdp_conformance.report.symptoms import LOUD, SILENT, is_undeclared, symptom
from fsdp_conformance.report.text import abridge, one_line
from fsdp_conformance.report.wording import caveats
from fsdp_conformance.spec.features import CORE
from fsdp_conformance.spec.verdicts import Verdict

ABSENT = "-"
HEADLINE = (
    "implementation",
    "version",
    "spec",
    "device",
    "core",
    "features met",
    "silent bugs",
    "loud bugs",
    "documented misuse, not refused",
    "declared refusals",
    "undeclared refusals",
    "broken clauses",
    "cases",
)
_MAX_CHANGES = 50
_SEVERITY = {Verdict.PASS: 0, Verdict.REFUSED: 1, Verdict.WARN: 2} | dict.fromkeys(BROKEN, 3)


class Movement(Enum):
    REGRESSED = "regressed"
    FIXED = "fixed"
    UNJUDGED = "no longer judged"
    NEW_FAILURE = "newly judged and broken"
    OTHER = "changed otherwise"


@dataclass
class Column:
    label: str
    report: Report
    profiles: dict[str, ProfileStanding]
    clauses: dict[str, ClauseStanding]

    def profile_cell(self, name: str) -> str:
        return self.profiles[name].status.value if name in self.profiles else ABSENT

    def clause_cell(self, name: str) -> str:
        """The clause's worst verdict, and the share of its cases with that verdict unless it is all."""
        standing = self.clauses.get(name)
        if standing is None or standing.verdict is None:
            return ABSENT
        verdict, total = standing.verdict, len(standing.cases) + len(standing.absent)
        alike = len(standing.broken) or sum(case.verdict is verdict for case in standing.cases)
        cell = verdict.value if alike == total else f"{verdict} {alike}/{total}"
        if any(symptom(case) == SILENT for case in standing.broken):
            return f"{cell} (silent)"
        return (
            f"{cell} (undeclared)"
            if verdict is Verdict.REFUSED and any(map(is_undeclared, standing.cases))
            else cell
        )

    def headline(self) -> list[str]:
        run = self.report.run
        claimed = [each for each in self.profiles.values() if each.claimed and each.name != CORE]
        met = sum(each.status is Status.CONFORMANT for each in claimed)
        found = findings(self.report)
        symptoms = [finding.symptom for finding in found if not finding.misuse]
        refusals = [case.declared for case in self.report.cases if case.verdict is Verdict.REFUSED]
        core = self.profiles[CORE].cases if CORE in self.profiles else []
        doubt = ", with undeclared refusals" if any(map(is_undeclared, core)) else ""
        return [
            self.label,
            run.implementation_version or ABSENT,
            run.spec_version,
            run.device,
            self.profile_cell(CORE) + (doubt if self.profile_cell(CORE) == Status.CONFORMANT else ""),
            f"{met} of {len(claimed)} claimed",
            *map(str, (symptoms.count(SILENT), symptoms.count(LOUD), len(found) - len(symptoms))),
            *map(str, (refusals.count(True), refusals.count(False))),
            str(sum(bool(standing.broken) for standing in self.clauses.values())),
            describe_tally(self.report.cases),
        ]


@dataclass
class History:
    """What changed from one run of an implementation to the next, as a line for each case."""

    title: str
    changes: dict[Movement, list[str]]


@dataclass
class ReportComparison:
    columns: list[Column]
    #: The clauses that some report has a result for, by profile.
    clauses: dict[str, list[ClauseInfo]]
    histories: list[History]

    def notes(self) -> list[str]:
        notes = [f"{column.label}: {note}" for column in self.columns for note in caveats(column.report.run)]
        specs = sorted({column.report.run.spec_version for column in self.columns})
        if len(specs) > 1:
            notes.append(f"The runs used different versions of the spec: {', '.join(specs)}.")
        return notes


def compare(reports: Sequence[Report]) -> ReportComparison:
    """`reports` side by side. Runs of one implementation count as older to newer in the order given."""
    labels = _labels([report.run for report in reports])
    columns = [_column(label, report) for label, report in zip(labels, reports, strict=True)]
    clauses = {name: each.clause for column in columns for name, each in column.clauses.items() if each.cases}
    grouped = defaultdict(list)
    for clause in sorted(clauses.values(), key=lambda clause: (clause.profile != CORE, clause.profile)):
        grouped[clause.profile].append(clause)
    histories = []
    latest: dict[str, Column] = {}
    for column in columns:
        if earlier := latest.get(column.report.run.implementation):
            histories.append(_history(earlier, column))
        latest[column.report.run.implementation] = column
    return ReportComparison(columns, dict(grouped), histories)


def comparison_lines(comparison: ReportComparison) -> list[str]:
    columns = comparison.columns
    rows = [["clause", *(column.label for column in columns)]]
    for profile, clauses in comparison.clauses.items():
        rows.append([f"[{profile}]", *(column.profile_cell(profile) for column in columns)])
        rows += [[clause.id, *(column.clause_cell(clause.id) for column in columns)] for clause in clauses]
    lines = [*table(rows), "", *table([HEADLINE, *(column.headline() for column in columns)])]
    lines += [f"note: {one_line(note, 400)}" for note in comparison.notes()]
    for history in comparison.histories:
        lines += ["", one_line(history.title) + (":" if history.changes else ": no regression, no fix")]
        for change, items in history.changes.items():
            lines.append(f"  {change.value} ({len(items)}):")
            lines += [f"    {one_line(item, 400)}" for item in abridge(items, _MAX_CHANGES)]
    return lines


def _column(label: str, report: Report) -> Column:
    profiles = {profile.name: profile for profile in profile_standings(report)}
    clauses = {each.clause.id: each for profile in profiles.values() for each in profile.clauses}
    return Column(label, report, profiles, clauses)


def _labels(runs: list[RunInfo]) -> list[str]:
    """Each run's implementation, with the first fact that tells it from other runs of the same one."""
    facts: list[Callable[[RunInfo], str]] = [
        lambda run: run.implementation_version,
        lambda run: run.device,
        lambda run: f"spec {run.spec_version}",
        lambda run: f"torch {run.versions.get('torch')}",
    ]
    labels = []
    for number, run in enumerate(runs, start=1):
        peers = [peer for peer in runs if peer.implementation == run.implementation]
        telling = (fact(run) for fact in facts if len(set(map(fact, peers))) == len(peers))
        suffix = f" ({next(telling, f'report {number}')})" if len(peers) > 1 else ""
        labels.append(run.implementation + suffix)
    return labels


def _history(earlier: Column, later: Column) -> History:
    before = {case.id: case.verdict for case in earlier.report.cases}
    after = {case.id: case.verdict for case in later.report.cases}
    programs = {case.id: case.pairs.choices for case in earlier.report.cases if case.pairs}
    found = defaultdict(list)
    for case in {case.id: case for case in (*earlier.report.cases, *later.report.cases)}.values():
        if case.id in later.report.newer_cases:
            continue
        old, new = before.get(case.id), after.get(case.id)
        if case.pairs and programs.get(case.id, case.pairs.choices) != case.pairs.choices:
            if old is not new:  # The rows follow the claims and the release of torch.
                movement = _classify(None, new) or Movement.OTHER
                found[movement].append(f"{case.id} {old} -> {new}, with another program")
            continue
        if change := _classify(old, new):
            verdicts = f"{old or 'absent'} -> {new or 'absent'}"
            found[change].append(f"{case.id} [{', '.join(case.clauses)}] {verdicts}")
    changes = {change: found[change] for change in Movement if change in found}
    return History(f"From {earlier.label} to {later.label}", changes)


def _classify(old: Verdict | None, new: Verdict | None) -> Movement | None:
    if old is new:
        return None
    if old is None or not old.is_judged:
        if new in BROKEN:
            return Movement.NEW_FAILURE
        return Movement.OTHER if old and new else None
    if new is Verdict.UNSUPPORTED and old not in BROKEN:
        return Movement.REGRESSED
    if new is None or not new.is_judged:  # a failure that stopped running is not fixed
        return Movement.UNJUDGED
    if _SEVERITY[old] == _SEVERITY[new]:
        return Movement.OTHER
    return Movement.REGRESSED if _SEVERITY[new] > _SEVERITY[old] else Movement.FIXED
