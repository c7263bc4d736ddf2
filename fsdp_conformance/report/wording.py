"""The phrases that all renderings share, so that they say the same thing."""

import shlex
from collections import defaultdict
from dataclasses import dataclass

from fsdp_conformance.report.results import CaseResult, MemoryChart, RankReport, Report, RunInfo
from fsdp_conformance.report.standing import BROKEN, is_known
from fsdp_conformance.report.text import count, name_ranks, one_line
from fsdp_conformance.spec.difference import Difference
from fsdp_conformance.spec.releases import NEWEST_TORCH, is_newer_than_described
from fsdp_conformance.spec.verdicts import Verdict

COLLECTIVES = "collectives"
UNDECLARED_ADVICE = "Each may be a crash. If it is intended, declare it in the adapter or expectations."


@dataclass
class RankGroup:
    """Ranks that ended in the same way."""

    title: str
    traceback: str


def implementation_name(run: RunInfo) -> str:
    return f"{run.implementation} {run.implementation_version}".strip()


def run_facts(run: RunInfo) -> dict[str, str]:
    hardware = f"{run.device_count} x {run.device_name}" if run.device_count and run.device_name else ""
    nodes = f"on {run.nodes} nodes" if run.nodes > 1 else ""
    why = "; ".join(filter(None, [f"{hardware} {nodes}".strip(), run.device_reason]))
    versions = [f"{name} {version}" for name, version in sorted(run.versions.items())]
    chosen = {"model": run.model, "every program with": run.given_choices, "command": run.script}
    return {
        "implementation": implementation_name(run),
        "versions": ", ".join([*versions, f"spec {run.spec_version}"]),
        "device": f"{run.device} ({why})" if why else run.device,
        "backend": f"{run.backend}, seed {run.seed}" + (", isolated cases" if run.isolated else ""),
        **{name: text for name, text in chosen.items() if text},
        **run.checked,
        **run.costs,
    }


def caveats(run: RunInfo) -> list[str]:
    """What a reader must know before trusting the verdicts of `run`."""
    notes = []
    if run.interrupted:
        notes.append(f"The run ended early: {run.interrupted}")
    if run.selection:
        notes.append(f"The run was narrowed: {', '.join(run.selection)}")
    if run.devices_shared:
        notes.append(f"Some ranks shared a device, using {run.shared_backend or run.backend}.")
    if run.limits:
        notes.append(f"The verdicts hold within the adapter's declared limits: {', '.join(run.limits)}.")
    if run.cuda_redirected:
        notes.append(f"torch.cuda was redirected to the {run.device} device.")
    if is_newer_than_described(version := run.versions.get("torch", "")):
        notes.append(
            f"torch {version} is newer than {NEWEST_TORCH}, the last release that this package describes, so "
            "a failure may be a change that PyTorch made on purpose. Upgrade fsdp-conformance."
        )
    if run.undescribed_api:
        notes.append(f"No case uses these parts of its FSDP: {', '.join(run.undescribed_api)}")
    return notes


def backend_faults(report: Report) -> list[str]:
    """What a reader must know first, if the backend computes wrong results with no FSDP at all."""
    broken = [c for c in report.cases if c.suite == COLLECTIVES and c.verdict in BROKEN and not is_known(c)]
    if not broken:
        return []
    return [
        f"The backend is at fault: {report.run.backend} on {report.run.device} fails "
        f"{count(len(broken), 'case')} of the {COLLECTIVES} suite, which uses no FSDP. Other failures may "
        f"follow from that. The first: {gist(broken[0])}"
    ]


def describe_difference(difference: Difference) -> str:
    allowed = f"tolerance {difference.tolerance:.3g}" if difference.tolerance else "must be bit for bit"
    subject = f"{difference.what} of {difference.tensor}" if difference.tensor else difference.what
    text = (
        f"{subject} on rank {difference.rank} after {count(difference.step, 'step')}: "
        f"error {difference.error:.3g}, {allowed}"
    )
    look = f"it is {difference.look}" if difference.look else ""
    return "; ".join(filter(None, (text, look, difference.detail)))


def describe_bytes(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size) >= scale:
            return f"{size / scale:.4g} {unit}"
    return count(round(size), "byte")


def describe_peak(chart: MemoryChart) -> str:
    peak = max(chart.values)
    index = chart.values.index(peak)
    where = f" at {chart.labels[index]}" if index < len(chart.labels) else ""
    return f"peak {describe_bytes(peak)}{where}, bound {describe_bytes(chart.bound)}"


def fold_ranks(ranks: list[RankReport]) -> list[RankGroup]:
    """`ranks` in their order, the root cause first, with identical endings folded into one."""
    if all(rank.state in ("passed", "skipped") and not rank.traceback for rank in ranks):
        return []
    numbers = defaultdict(list)
    for rank in ranks:
        numbers[rank.state, rank.traceback].append(rank.rank)
    groups = [
        RankGroup(f"{name_ranks(sorted(members))} {state}", traceback)
        for (state, traceback), members in numbers.items()
    ]
    frames, _, _ = groups[0].traceback.rstrip().rpartition("\n")
    for group in groups[1:]:  # ranks often fail at the same line with numbers of their own
        if "\n" in frames and group.traceback.startswith(frames + "\n"):
            group.traceback = f"(the same frames as {groups[0].title}){group.traceback.removeprefix(frames)}"
    if len(groups) > 1 and ranks[0].state in ("raised", "died"):
        groups[0].title += " (root cause)"
    return groups


def shows_collectives(case: CaseResult) -> bool:
    hung = case.verdict is Verdict.TIMEOUT or any(rank.state == "hung" for rank in case.ranks)
    return hung and any(rank.collectives for rank in case.ranks)


def rank_output(case: CaseResult) -> str:
    """What the ranks printed and warned of, each under its number."""
    parts = []
    for rank in sorted(case.ranks, key=lambda rank: rank.rank):
        lines = [rank.output.rstrip(), *(f"warning: {warning}" for warning in rank.warnings)]
        if text := "\n".join(filter(None, lines)):
            parts.append(f"--- rank {rank.rank} ---\n{text}")
    return "\n".join(parts)


def gist(case: CaseResult) -> str:
    """One line on why the verdict of `case` is what it is."""
    if not case.message and case.difference:
        return one_line(describe_difference(case.difference))
    return one_line(case.message)


def name_to_reproduce(case: CaseResult) -> str:
    """The choices of its first cause, or else its id."""
    return (" ".join(case.causes[0].choices) if case.causes else "") or case.id


def reproduce_command(case: CaseResult) -> str:
    """To run in the report's folder."""
    return shlex.join(
        ["fsdp-conformance", "reproduce", "report.json", name_to_reproduce(case), "--output", "fault.py"]
    )
