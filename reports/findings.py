"""Prints docs/findings.md from the confirmed failures in reports/expected."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.expectations import load_expectations
from fsdp_conformance.report.expectations.entry import Entry, Subject
from fsdp_conformance.report.symptoms import LOUD, SILENT
from fsdp_conformance.spec.releases import NEWEST_TORCH

_REPORTS = Path(__file__).parent
#: The releases of torch that some expectation file describes.
_DESCRIBED = ("2.11", "2.12", "2.13", "2.14", "2.15", NEWEST_TORCH)
_MISUSE = "misuse"
_ORDER = (SILENT, LOUD, _MISUSE)
_CONFIRM = re.compile(r"\s*Confirm: (\w+)\.$")
_REPRODUCTION = re.compile(r"^@reproduction\(.*\)\ndef (\w+)", re.MULTILINE)

INTRODUCTION = """\
# Findings

Faults in other projects' implementations, with torch 2.13.0 on [`sim`](sim.md). Each fails a case of the
suites, and each was confirmed by a few lines of ordinary code without the harness. The races
rest on `sim`'s model of streams; [some have been seen on a GPU](devices.md#what-has-run-on-a-gpu).

A row is *misuse* if the library's manual forbids what the case does. The library then has no bug, but the
user gets no clear error. Such rows come last, and say where the manual states the rule. Only PyTorch's
manuals of [FSDP2](https://docs.pytorch.org/docs/stable/distributed.fsdp.fully_shard.html) and FSDP1 were
checked, so a row of another library may be misuse too. The labels are model-labelled.

"Fixed by" names the first release of torch on which the case passes, or the reproduction no longer shows the
fault. Not every release between was tried.

Each row is one fault, however many cases it fails. The silent ones come first: they give a wrong result
and no error, in at least one case. A loud one raises or hangs.

The upstream column, from [reports/upstream.toml](../reports/upstream.toml), links an issue or pull request
with the same trigger and symptom. The matches are model-labelled and come from a search of a stored copy of
public issue threads, so "none found" does not prove that a fault is new.

To repeat one, [install the library](field.md) and put a row's `CASE` or `NAME` into its section's commands.
A `CASE` of `combinations.any` is a [cause](combinations.md#causes): put a value for each `*`,
and run `--fsdp-with "CASE" -k as_given`. [`reproduce`](reproducing.md) writes a script from that run's
report.
This page is generated from [reports/expected](../reports/expected), which also explains refusals, warnings
and unclaimed features: `python reports/findings.py > docs/findings.md`."""


@dataclass(frozen=True)
class Section:
    title: str
    adapter: str
    script: str
    #: The adapter whose faults this one shares, and which are not listed again.
    builds_on: str = ""
    variables: str = ""
    remark: str = ""


SECTIONS = (
    Section("PyTorch 2.11 to 2.16: FSDP2", "torch-fsdp2", "torch_fsdp2"),
    Section("PyTorch 2.11 to 2.16: FSDP1", "torch-fsdp1", "torch_fsdp1"),
    Section(
        "FSDP1 with `use_orig_params=False`", "torch-fsdp1-flat", "torch_fsdp1", "torch-fsdp1", "FLAT=1 "
    ),
    Section(
        "Accelerate 1.16.0 with FSDP2",
        "accelerate-fsdp2",
        "hugging_face",
        "torch-fsdp2",
        remark="It also ignores a callable `auto_wrap_policy`, and shards the model as one unit "
        "(`callable_policy_is_ignored`). No case shows that, since the adapter names units by class.",
    ),
    Section("Transformers 5.27.1: the `Trainer`", "transformers-trainer", "hugging_face", "accelerate-fsdp2"),
    Section("Accelerate 1.16.0 with FSDP1", "accelerate-fsdp1", "hugging_face", "torch-fsdp1"),
    Section(
        "Transformers 5.27.1: `DistributedConfig`", "transformers-fsdp2", "transformers_fsdp2", "torch-fsdp2"
    ),
    Section("DeepSpeed 0.20.4: ZeRO stage 3", "deepspeed-zero3", "deepspeed_zero3"),
    Section("FairScale 0.4.13", "fairscale", "fairscale_fsdp"),
    Section("Megatron-FSDP 0.6.1", "megatron-fsdp", "megatron_sharding"),
    Section(
        "Megatron-FSDP with `fully_shard_optimizer`",
        "megatron-fsdp-optimizer",
        "megatron_sharding",
        "megatron-fsdp",
    ),
    Section(
        "Megatron-FSDP 0.6.1: the experimental engine", "megatron-fsdp-experimental", "megatron_experimental"
    ),
    Section("torchtitan 0.2.2: SimpleFSDP", "simple-fsdp", "simple_fsdp"),
    Section("YaFSDP, at commit 669fc36", "ya-fsdp", "yafsdp"),
    Section("Lightning 2.6.6: `FSDPStrategy`", "lightning-fsdp", "lightning_fsdp", "torch-fsdp1"),
    Section("Lightning 2.6.6: `ModelParallelStrategy`", "lightning-fsdp2", "lightning_fsdp"),
)


def confirmed(adapter: str) -> dict[str, list[Entry]]:
    """The entries about failures, by the name of their reproduction."""
    found: dict[str, list[Entry]] = {}
    for entry in load_expectations(_REPORTS / "expected" / f"{adapter}.toml").entries:
        if (match := _CONFIRM.search(entry.reason)) and any(v.is_failure for v in entry.verdicts):
            found.setdefault(match[1], []).append(entry)
    return found


def faults_under(section: Section) -> set[str]:
    """Those of the adapter that it builds on, and of what that one builds on."""
    below = next((each for each in SECTIONS if each.adapter == section.builds_on), None)
    return {*confirmed(below.adapter), *faults_under(below)} if below else set()


def reproductions(script: str) -> set[str]:
    """A script with many keeps them by subject, in a folder beside it."""
    folder = _REPORTS / "confirm"
    paths = [*folder.glob(f"{script}.py"), *folder.glob(f"{script}_faults/*.py")]
    return {name for path in paths for name in _REPRODUCTION.findall(path.read_text(encoding="utf-8"))}


def upstream_reports() -> dict[str, dict[str, str]]:
    """What the search found, by script and by the name of the reproduction."""
    tables = tomlkit.parse((_REPORTS / "upstream.toml").read_text(encoding="utf-8")).unwrap()
    for script, reports in tables.items():
        if unknown := sorted(reports.keys() - reproductions(script)):
            raise SystemExit(f"upstream.toml: confirm/{script}.py has no reproduction {', '.join(unknown)}")
    return tables


def link(report: str | None) -> str:
    if not report:
        return "not searched" if report is None else "none found"
    repository, _, number = report.partition("#")
    return f"[{report.partition('/')[2]}](https://github.com/{repository}/issues/{number})"


def fixed_by(entries: list[Entry]) -> str:
    """The release of torch from which on no entry expects the fault; empty if the newest still has it."""
    bounds = [dict(entry.conditions.versions).get("torch") for entry in entries]
    with_it = [r for r in _DESCRIBED if any(bound is None or bound.contains(r) for bound in bounds)]
    return next(iter(_DESCRIBED[_DESCRIBED.index(with_it[-1]) + 1 :]), "")


def rows(section: Section, reports: dict[str, str]) -> Iterator[str]:
    inherited = faults_under(section)
    defined = reproductions(section.script)
    cases = [Runner.blank_result(case) for case in suite_cases()]
    for name, entries in confirmed(section.adapter).items():
        if name in inherited:
            continue
        named = [case for case in cases if any(entry.distance(case) is not None for entry in entries)]
        causes = [entry.names[0] for entry in entries if entry.subject is Subject.CAUSE]
        if not (named or causes) or name not in defined:
            raise SystemExit(f"{section.adapter}: {name} names no case, or is not in {section.script}.py")
        first = named[0] if named else None
        clause = first.clauses[0] if first else "combinations.any"
        case = first.id.rpartition("::")[2] if first else causes[0]
        report = reports.get(name)
        what = _CONFIRM.sub("", entries[0].reason).replace(f" ({report})", "").replace("_", r"\_")
        symptom = SILENT if any(SILENT in entry.symptoms for entry in entries) else LOUD
        if misuse := next(filter(None, (entry.misuse for entry in entries)), ""):
            symptom, what = f"{_MISUSE}, {symptom}", f"{what} {misuse}"
        if release := fixed_by(entries):
            what += f" **Fixed by torch {release}.**"
        yield f"| {symptom} | `{clause}` | {what} | `{case}` | `{name}` | {link(report)} |"


def tally(rows: list[str]) -> str:
    silent, loud, misuse = (sum(row.startswith(f"| {word}") for row in rows) for word in _ORDER)
    bugs = [row for row in rows if not row.startswith(f"| {_MISUSE}")]
    reported, fixed = (sum(mark in row for row in bugs) for mark in ("](https://github.com/", "**Fixed by"))
    return (
        f"Bugs: {silent} silent and {loud} loud; {reported} reported upstream, and {fixed} fixed by a "
        f"release of torch. Documented misuse: {misuse}."
    )


def page() -> str:
    upstream = upstream_reports()
    parts = [INTRODUCTION]
    for section in SECTIONS:
        parts.append(f"## {section.title}")
        if section.builds_on:
            parts.append(f"Only what `{section.builds_on}` does not have already.")
        parts.append(
            f"```sh\nfsdp-conformance run --fsdp-impl {section.adapter} -k CASE\n"
            f"{section.variables}python reports/confirm/{section.script}.py NAME\n```"
        )
        found = rows(section, upstream.get(section.script, {}))
        ordered = sorted(found, key=lambda row: (_ORDER.index(row.split()[1].rstrip(",")), row))
        parts.append(tally(ordered))
        header = ["| symptom | clause | fault | CASE | NAME | upstream |", "|---|---|---|---|---|---|"]
        parts.append("\n".join([*header, *ordered]))
        if section.remark:
            parts.append(section.remark)
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())
