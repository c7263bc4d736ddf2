"""Describes a run for its report, and a case for whoever wants to repeat it."""

import shlex
from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timezone

from fsdp_conformance.adapters.public_api import undescribed_api
from fsdp_conformance.authoring.description import Case
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.results import ClauseInfo, RunInfo
from fsdp_conformance.spec.clause import Clause
from fsdp_conformance.spec.clauses import CLAUSES
from fsdp_conformance.spec.versions import NEWEST, in_version


def describe_run(runner: Runner) -> RunInfo:
    machine, settings = runner.machine, runner.settings
    return RunInfo(
        implementation=machine.adapter_name,
        implementation_version=next(iter(machine.libraries.values()), ""),
        features=sorted(machine.features),
        versions=machine.versions,
        spec_version=str(settings.spec),
        device=machine.device,
        device_requested=settings.device,
        device_reason=machine.device_reason,
        device_name=machine.device_name,
        device_count=runner.device_count,
        backend=machine.backend,
        seed=settings.seed,
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        nodes=len(runner.nodes),
        cuda_redirected=machine.cuda_redirected,
        delays_find_races=machine.device != "cpu" and not machine.has_race_checker,
        isolated=settings.isolate,
        strength=settings.strength,
        model=settings.model or "",
        given_choices=settings.given_choices,
        undescribed_api=undescribed_api(),
        limits=list(machine.limits),
    )


def describe_extras(left_out: Iterable[Case]) -> list[str]:
    """One line on the extras that would add these cases, or none."""
    counts = Counter(
        (case.missing_extra, str(case.extra_module).partition(".")[0])
        for case in left_out
        if case.missing_extra and not case.missing_api
    )
    parts = [f"[{extra}] {number} with {library}" for (extra, library), number in sorted(counts.items())]
    return [f"extras would add cases: {', '.join(parts)}"] if parts else []


def spec_clauses(version: int) -> dict[str, ClauseInfo]:
    return describe_clauses(clause for clause in CLAUSES.values() if in_version(version, clause.id))


def describe_clauses(clauses: Iterable[Clause]) -> dict[str, ClauseInfo]:
    return {c.id: ClauseInfo(c.id, c.text, c.reason, c.level, c.profile) for c in clauses}


def repeat_command(runner: Runner, target: str, *, installed: bool) -> str:
    settings = runner.settings
    words = ["fsdp-conformance", "run"] if installed else ["pytest"]
    words += ["--fsdp-impl", settings.adapter, "--fsdp-device", runner.machine.device]
    for flag, value in (("backend", settings.backend), ("seed", settings.seed), ("model", settings.model)):
        words += [f"--fsdp-{flag}", str(value)] if value else []
    words += ["--fsdp-shared-backend", settings.shared_backend] if settings.shared_backend else []
    words += ["--fsdp-with", settings.given_choices] if settings.given_choices else []
    words += ["--fsdp-spec", str(settings.spec)] if settings.spec < NEWEST else []
    words += ["--fsdp-strength", str(settings.strength)] if settings.strength > 2 else []
    return shlex.join([*words, target])
