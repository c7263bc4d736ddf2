"""An examination as the usual report, with one case for each rule, and as text for the terminal."""

import linecache
import textwrap
from collections import Counter

from fsdp_conformance.judging.diagnosis import name_ranks
from fsdp_conformance.report.text import count, one_line, printable
from fsdp_conformance.report.wording import describe_bytes
from fsdp_conformance.results import CaseResult, RankReport, Report, RunInfo
from fsdp_conformance.script.examination import Examination
from fsdp_conformance.script.records import Blame, Finding, Job, RankLog
from fsdp_conformance.script.rules import COMPARED, Rule
from fsdp_conformance.spec.features import SCRIPT
from fsdp_conformance.spec.verdicts import Verdict

_WIDTH = 110
_LAST_LINES = 25


def as_report(result: Examination, job: Job, run: RunInfo) -> Report:
    rules = [rule for rule in Rule if not job.waivers.cover(rule)]
    cases = [_case(rule, result, job, run.script) for rule in rules]
    run.costs = describe_costs(result.run.logs)
    return Report(run, cases, [rule.clause for rule in rules], {case.id: case.clauses for case in cases})


def _case(rule: Rule, result: Examination, job: Job, command: str) -> CaseResult:
    case = CaseResult(f"{SCRIPT}::{rule}", SCRIPT, [rule.clause.id], Verdict.PASS, 0.0, repeat=command)
    case.world_size = job.world_size
    if finding := result.findings.get(rule):
        case.verdict, case.silent = Verdict.FAIL, rule is not Rule.COLLECTIVES
        case.message, case.difference = "\n".join(_paragraphs(finding)), finding.difference
    elif rule is Rule.RUNS and result.obstacle:
        case.verdict, case.message = Verdict.ERROR, result.obstacle
    elif rule in result.unchecked:
        case.verdict, case.message = Verdict.NOT_RUN, result.unchecked[rule]
    elif rule is Rule.GRADIENTS:
        case.margin = result.margin
    if rule is Rule.RUNS:
        logs = sorted(result.run.logs, key=lambda log: log.rank != result.run.failed_rank)
        case.ranks = [_rank_report(log) for log in logs]
    return case


def _rank_report(log: RankLog) -> RankReport:
    if log.ended is None:
        return RankReport(log.rank, "stopped", output=log.output)
    return RankReport(log.rank, "raised" if log.ended.error else "passed", log.ended.traceback, log.output)


def _paragraphs(finding: Finding) -> list[str]:
    path, _, number = finding.line.rpartition(":")
    source = linecache.getline(path, int(number)).strip() if number.isdecimal() else ""
    place = f"step {finding.step}, {name_ranks(list(finding.ranks))}"
    place += f", {finding.line}" if finding.line else ""
    whose = "a mistake in the script" if finding.blame is Blame.SCRIPT else "a fault of the engine"
    code = [f"    {source}"] if source else []
    return [finding.what, f"This is {whose}, at {place}", *code, f"Remedy: {finding.remedy}"]


def describe_costs(logs: list[RankLog]) -> dict[str, str]:
    costs = {}
    for log in (log for log in logs if log.steps):
        last = {step.optimizer: step.costs for step in log.steps}.values()
        parts = {
            "weights": max(each.weights for each in last),
            "gradients": max(step.costs.gradients for step in log.steps),
            "optimizer state": sum(each.optimizer_state for each in last),
        }
        if peak := max(step.costs.peak for step in log.steps):
            parts["activations, gathered weights and the rest"] = max(0, peak - sum(parts.values()))
            listed = ", ".join(f"{name} {describe_bytes(size)}" for name, size in parts.items())
            costs[f"peak memory, rank {log.rank}"] = f"{describe_bytes(peak)}: {listed}"
    for log in [log for log in logs if log.steps][:1]:
        traffic: Counter[str] = Counter()
        for each in {step.optimizer: step.costs for step in log.steps}.values():
            traffic.update(each.traffic)
        listed = ", ".join(f"{kind} {describe_bytes(size)}" for kind, size in traffic.most_common())
        costs[f"collectives in a step, rank {log.rank}"] = f"{describe_bytes(traffic.total())}: {listed}"
        name, size = log.steps[-1].costs.largest_unit
        costs["largest unit"] = f"{name}, {size:,} parameters"
    return costs


def terminal_lines(report: Report, result: Examination) -> list[str]:
    lines = [line for name, text in report.run.costs.items() for line in _wrap(f"{name}: {text}", "")]
    for case in report.cases:
        if case.verdict is Verdict.FAIL:
            known = f" (expected: {case.expected_reason})" if case.expected else ""
            lines += ["", f"FINDING {_rule_of(case)}{known}"]
            lines += [line for text in case.message.splitlines() for line in _wrap(text, "  ")]
    lines.append("")
    if result.run.failure and not result.run.findings:
        log = result.run.logs[result.run.failed_rank]
        text = log.ended.traceback if log.ended and log.ended.traceback else log.output
        lines += [f"  {line}" for line in printable(text).splitlines()[-_LAST_LINES:]]
    unchecked: dict[str, list[str]] = {}
    for case in report.cases:
        if case.verdict is Verdict.NOT_RUN:
            unchecked.setdefault(case.message, []).append(_rule_of(case))
    for why, rules in unchecked.items():
        lines += _wrap(f"not checked: {', '.join(rules)} ({one_line(why, 600)})", "")
    if passed := [_rule_of(case) for case in report.cases if case.verdict is Verdict.PASS]:
        steps = max(step.number for log in result.run.logs for step in log.steps) if _stepped(result) else 0
        extent = count(steps, "step")
        if any(str(rule) in passed for rule in COMPARED):
            extent += f"; {count(result.compared_steps, 'optimizer step')} compared with whole parameters"
        lines += _wrap(f"passed: {', '.join(passed)} ({extent})", "")
    if report.run.selection:
        lines += _wrap(f"waived: {', '.join(report.run.selection)}", "")
    heading = "The check is incomplete." if result.findings else "COULD NOT CHECK."
    return lines + (_wrap(f"{heading} {result.obstacle}", "") if result.obstacle else [])


def _stepped(result: Examination) -> bool:
    return any(log.steps for log in result.run.logs)


def _rule_of(case: CaseResult) -> str:
    return case.id.rpartition("::")[2]


def _wrap(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent or "    ",
        break_on_hyphens=False,
        break_long_words=False,
    )
