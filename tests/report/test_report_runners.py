"""The gate on the machines that people have, and what it tells a CI job."""

from dataclasses import replace

import pytest
from sample_reports import HOSTILE, MLP, passing_report, with_verdict

from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.ranks.pool import must_share
from fsdp_conformance.report.gate import Demands, decide
from fsdp_conformance.report.render.markdown import render_summary
from fsdp_conformance.report.results import CaseResult, ClauseInfo, Report
from fsdp_conformance.spec.clauses import CLAUSES
from fsdp_conformance.spec.verdicts import Verdict

DEMANDS = Demands(("all",), "cuda", "nccl", allow_few_devices=True)


def report_of(runner, count):
    """The real suites, placed on `count` GPUs by the real runner. Each case that it would run passes."""
    usual = runner.machine
    runner.machines[0] = replace(usual, device="cuda", backend="nccl", devices=tuple(range(count)))
    results = []
    for case in (case for case in suite_cases() if not case.lacks):
        result = CaseResult(case.id, case.suite, [each.id for each in case.clauses], Verdict.PASS, 0.0)
        result.world_size = case.world_size
        if obstacle := runner.obstacle(case):
            result.verdict, result.devices_needed = obstacle[0], runner._devices_needed(case)
        else:
            result.devices_shared = must_share(case, runner.machines)
        results.append(result)
    runner.machines[0] = usual
    run = passing_report(device="cuda", device_requested="cuda", backend="nccl", device_count=count).run
    run.features = list(usual.features)
    run.devices_shared, run.shared_backend = any(result.devices_shared for result in results), "gloo"
    named = {name for result in results for name in result.clauses}
    clauses = [
        ClauseInfo(c.id, c.text, c.reason, c.level, c.profile) for c in CLAUSES.values() if c.id in named
    ]
    run.features = [name for name in run.features if any(each.profile == name for each in clauses)]
    return Report(run, results, clauses, {result.id: result.clauses for result in results})


@pytest.mark.parametrize(("count", "apart"), [(1, "1"), (2, "1, 2"), (4, "1, 2, 3, 4"), (8, "1, 2, 3, 4, 6")])
def test_every_claimed_profile_is_gated_on_any_number_of_gpus(cpu_runner, count, apart):
    cpu_runner.use_adapter("reference")
    report = report_of(cpu_runner, count)
    decision = decide(report, DEMANDS)
    text = "\n".join(decision.lines())
    assert decision.exit_code == 0, text
    assert "On separate devices, with nccl" in text and f"at world sizes {apart}" in text
    assert ("On shared devices, with gloo" in text) == (count < 8)
    assert ("no data has passed between devices" in text) == (count == 1)
    assert (decide(report, replace(DEMANDS, allow_few_devices=False)).exit_code == 0) == (count == 8)
    for suite in ("streams", "memory", "cpu_offload"):
        case = next(c for c in report.cases if c.suite == suite and c.verdict is Verdict.PASS)
        assert decide(with_verdict(report, case.id, "fail"), DEMANDS).exit_code == 1
        assert decide(with_verdict(report, case.id, "not-run"), DEMANDS).exit_code == 1


def test_a_broken_backend_is_named_first(command):
    report = with_verdict(passing_report(), MLP, "fail", suite="collectives", message="a wrong average")
    code, out = command("gate", report)
    assert code == 1 and "The backend is at fault" in out.splitlines()[0]
    summary = render_summary(report)
    assert summary.index("The backend is at fault") < summary.index("|")


def test_annotations_hold_an_implementations_text_as_text(command):
    report = with_verdict(passing_report(), MLP, "fail", message=f"100% off\n::error::forged {HOSTILE}")
    code, out = command("gate", report, "--annotate")
    lines = out.splitlines()
    resumed = lines.index(lines[0].replace("::stop-commands", "") + "::")
    (annotation,) = lines[resumed + 1 :]
    assert code == 1 and annotation.startswith("::error title=") and "100%25 off" in annotation
    assert command("gate", passing_report(), "--annotate")[1].splitlines()[-1].startswith("::notice ")
