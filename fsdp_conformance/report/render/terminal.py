"""Plain text: the header and the closing summary of a run, and the explanation of one case."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from fsdp_conformance.report.causes import findings
from fsdp_conformance.report.evidence import describe_lines
from fsdp_conformance.report.expectations import objected_ids
from fsdp_conformance.report.pairs import describe_pairs
from fsdp_conformance.report.results import CaseResult, ClauseInfo, Report, RunInfo
from fsdp_conformance.report.standing import (
    ClauseStanding,
    Status,
    by_suite,
    clause_standings,
    describe_tally,
    is_known,
    own_cases,
    profile_standings,
    tally,
)
from fsdp_conformance.report.symptoms import MEANINGS, by_cause, describe_cause, is_undeclared, label, symptom
from fsdp_conformance.report.text import WIDTH, abridge, clip, count, one_line, printable, wrap
from fsdp_conformance.report.wording import (
    UNDECLARED_ADVICE,
    backend_faults,
    caveats,
    describe_difference,
    describe_peak,
    fold_ranks,
    gist,
    run_facts,
    shows_collectives,
)
from fsdp_conformance.spec.features import CORE
from fsdp_conformance.spec.verdicts import Verdict

_MAX_PARAGRAPH = 12_000
_MAX_LISTED = 40
_AS_INSTALLED = "passed as far as installed"


def header_lines(run: RunInfo) -> list[str]:
    return [f"fsdp {name}: {one_line(value, 400)}" for name, value in run_facts(run).items()]


def summary_lines(report: Report, uninstalled: Collection[str] = ()) -> list[str]:
    """The closing table by suite, the profile verdicts, the clauses that are broken, and the findings.

    `uninstalled` has the ids of the cases that were left out because a library is missing.
    """
    sections = [
        [line for fault in backend_faults(report) for line in _wrap(fault)],
        _suite_table(report.cases),
        _profile_lines(report, uninstalled),
        _wrap(describe_pairs(report)),
        _broken_lines(clause_standings(report)),
        _finding_lines(report),
        _undeclared_lines(report.cases),
        _objection_lines(report),
        [one_line(caveat, 400) for caveat in caveats(report.run)],
    ]
    return [line for section in sections if section for line in ("", *section)][1:]


def explain(case: CaseResult, clauses: Mapping[str, ClauseInfo]) -> str:
    """Everything that is known about the verdict of `case`, except the ranks' captured output."""
    verdict = f"verdict: {label(case)}" + (f" at world size {case.world_size}" if case.world_size else "")
    verdict += f" ({symptom(case)}: {MEANINGS[symptom(case)]})" if symptom(case) else ""
    head = [verdict, *(_clause_line(name, clauses) for name in case.clauses)]
    if case.expected:
        head.append(f"expected: {' or '.join(case.expected)} ({case.expected_reason})")
    facts = [case.message]
    facts += [
        f"cause: {describe_cause(part.causes[0])} ({label(part)}: {gist(part)})"
        for part in by_cause(case)
        if part.causes
    ]
    if case.difference:
        facts.append(f"first difference: {describe_difference(case.difference)}")
    if case.needless:
        facts.append(f"fails alike without: {', '.join(case.needless)}")
    facts += [describe_lines(case), f"documented misuse: {case.misuse}" if case.misuse else ""]
    if case.chart and case.chart.values:
        facts.append(f"{case.chart.title}: {describe_peak(case.chart)}")
    paragraphs = ["\n".join(head), "\n".join(filter(None, facts))]
    paragraphs += [f"--- {group.title} ---\n{group.traceback}" for group in fold_ranks(case.ranks)]
    if shows_collectives(case):
        paragraphs.append(_collectives(case))
    if case.repeat:
        paragraphs.append(f"repeat with: {case.repeat}")
    return "\n\n".join(printable(clip(text, _MAX_PARAGRAPH)).rstrip() for text in paragraphs if text)


def table(rows: Sequence[Sequence[str]], *, numeric: bool = False) -> list[str]:
    """`rows` in columns; with `numeric`, all but the first are aligned to the right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    align = str.rjust if numeric else str.ljust
    return ["  ".join([row[0].ljust(widths[0]), *map(align, row[1:], widths[1:])]).rstrip() for row in cells]


def _clause_line(name: str, clauses: Mapping[str, ClauseInfo]) -> str:
    clause = clauses.get(name)
    return f"clause {name} ({clause.level}, {clause.profile}): {clause.text}" if clause else f"clause {name}"


def _collectives(case: CaseResult) -> str:
    lines = ["last collectives, oldest first:"]
    for rank in sorted(case.ranks, key=lambda rank: rank.rank):
        lines.append(f"  rank {rank.rank} ({rank.state}):")
        lines += [f"    {name}" for name in rank.collectives or ["none"]]
    return "\n".join(lines)


def _suite_table(cases: list[CaseResult]) -> list[str]:
    if not cases:
        return ["No case ran."]
    verdicts = list(tally(cases))
    rows = [["suite", *verdicts, "seconds"]]
    for name, members in [*by_suite(cases).items(), ("total", cases)]:
        counts = tally(members)
        seconds = sum(case.seconds for case in members)
        rows.append([name, *(str(counts.get(verdict, ".")) for verdict in verdicts), f"{seconds:.1f}"])
    return table(rows, numeric=True)


def _profile_lines(report: Report, uninstalled: Collection[str]) -> list[str]:
    own = own_cases(report)
    lines = [f"your own {'model' if report.run.model else 'cases'}: {describe_tally(own)}"] if own else []
    others = defaultdict(list)
    for profile in profile_standings(report):
        if report.run.model and {case.id for case in profile.cases} <= set(report.own):
            continue  # the run is not about that profile
        if profile.name == CORE and profile.cases:
            lines.append(f"profile core: {profile.status} ({profile.detail})")
        elif profile.cases:
            others[_AS_INSTALLED if profile.lacks_only(uninstalled) else profile.status].append(profile.name)
    for status in (*Status, _AS_INSTALLED):
        if others[status]:
            lines += _wrap(f"{status}: {', '.join(others[status])}")
    return lines


def _broken_lines(standings: list[ClauseStanding]) -> list[str]:
    lines = []
    for standing in standings:
        if broken := standing.broken:
            known = sum(map(is_known, broken))
            ran = [case for case in standing.cases if case.verdict is not Verdict.UNSUPPORTED]
            share = f"{len(broken)} of {count(len(ran), 'case')}" + (f", {known} expected" if known else "")
            lines += _wrap(f"{standing.clause.id} ({share}): {standing.clause.text}", "  ")
    return ["broken clauses:", *lines] if lines else []


def _finding_lines(report: Report) -> list[str]:
    found = findings(report)
    lines = ["findings, new and silent ones first:"] if found else []
    for finding in found[:_MAX_LISTED]:
        standing = "documented misuse" if finding.misuse else "expected"
        known = f" ({standing}, {count(len(finding.cases), 'case')})" if finding.known else ""
        lines += _wrap(f"{finding.symptom}{known}: {finding.headline}", "  ")
        if not finding.known:
            lines += [
                f"      {one_line(finding.example.id)}",
                f"      {one_line(gist(finding.example), WIDTH)}",
            ]
            lines += wrap(describe_lines(finding.example), "      ")
    if not (report.run.script or all(finding.known for finding in found)):
        lines.append("  For a script that shows one: fsdp-conformance reproduce REPORT CASE --output FILE")
    more = len(found) - _MAX_LISTED
    return lines + ([f"  and {more} more; see report.html"] if more > 0 else [])


def _undeclared_lines(cases: list[CaseResult]) -> list[str]:
    messages = Counter(one_line(case.message, WIDTH - 16) for case in cases if is_undeclared(case))
    lines = [f"  {count(number, 'case')}: {message}" for message, number in messages.items()]
    return (
        [*_wrap(f"undeclared refusals. {UNDECLARED_ADVICE}"), *abridge(lines, _MAX_LISTED)] if lines else []
    )


def _objection_lines(report: Report) -> list[str]:
    """What pytest counts as failed, which the verdicts alone do not say."""
    objected = objected_ids(report)
    cases = [case for case in report.cases if case.id in objected]
    return [f"failing the run: {count(len(cases), 'case')} ({describe_tally(cases)})"] if cases else []


def _wrap(text: str, indent: str = "") -> list[str]:
    return wrap(one_line(text, 2000), indent)
