"""Small reports for the tests of this folder."""

from dataclasses import replace

from fsdp_conformance.report.results import CaseResult, ClauseInfo, MemoryChart, RankReport, Report, RunInfo
from fsdp_conformance.spec.clause import Level
from fsdp_conformance.spec.difference import Difference
from fsdp_conformance.spec.verdicts import Verdict

MLP = "suites/test_parity.py::TestParity::test_mlp[2]"
KEPT = "suites/test_parity.py::TestParity::test_kept_whole"
PRIMES = "suites/test_uneven.py::TestUneven::test_primes"
HEAD = "suites/test_tied.py::TestTied::test_head"
PEAK = "suites/test_memory.py::TestMemory::test_peak"
OFFLOAD = "suites/test_cpu_offload.py::TestOffload::test_step"

HOSTILE = (
    "</pre></title></script><script>window.hacked=1</script><img src=x onerror=window.hacked=1> ]]> <!-- "
    "\x00\x07\x1b[31mred\x1b[2J\ud800\uffff ``` | *bold* _it_ [link](http://localhost) &amp; \"' \r\n# end"
)

CLAUSES = [
    ClauseInfo(
        "parity.gradients", "Gradients equal the oracle's.", "Else it is another model.", Level.MUST, "core"
    ),
    ClauseInfo(
        "uneven.padding", "Padding never shows in `state_dict`.", "It is no weight.", Level.MUST, "core"
    ),
    ClauseInfo(
        "tied.shared", "Tied weights stay tied.", "Else they drift.", Level.CORRECT_OR_REFUSED, "tied"
    ),
    ClauseInfo(
        "memory.peak", "Few units are whole at a time.", "That is the point.", Level.MUST, "bounded-memory"
    ),
    ClauseInfo("offload.host", "Shards rest on the host.", "It frees the device.", Level.MUST, "cpu-offload"),
]


def passing_report(**run_fields):
    """A full run that meets every profile that it claims, and does not claim `cpu-offload`."""
    run = RunInfo(
        implementation="acme",
        implementation_version="1.2.0",
        features=["tied", "bounded-memory", "no-reshard"],
        versions={"python": "3.11.7", "torch": "2.13.0+cpu", "Acme_Lib": "0.16.1rc1"},
        spec_version="1.0",
        device="cpu",
        device_requested="auto",
        device_reason="no real accelerator was found",
        device_name="cpu",
        device_count=0,
        backend="gloo",
        seed=7,
        started="2026-01-02T03:04:05+00:00",
        seconds=3.0,
    )
    cases = [
        _case(MLP, "parity.gradients"),
        _case(KEPT, "parity.gradients", "no-reshard"),
        _case(PRIMES, "uneven.padding"),
        _case(HEAD, "tied.shared", "tied"),
        _case(PEAK, "memory.peak", "bounded-memory"),
        replace(_case(OFFLOAD, "offload.host", "cpu-offload"), verdict=Verdict.UNSUPPORTED),
    ]
    return Report(replace(run, **run_fields), cases, list(CLAUSES), {case.id: case.clauses for case in cases})


def with_verdict(report, case_id, verdict, **fields):
    cases = [replace(c, verdict=Verdict(verdict), **fields) if c.id == case_id else c for c in report.cases]
    return replace(report, cases=cases)


def narrowed(report, *case_ids, selection="-k part"):
    cases = [case for case in report.cases if case.id in case_ids]
    return replace(report, cases=cases, run=replace(report.run, selection=[selection]))


def case_of(report, case_id):
    return next(case for case in report.cases if case.id == case_id)


def failing_report():
    """A wrong gradient, a hang and too much memory."""
    trace = 'Traceback (most recent call last):\n  File "engine.py", line 9, in step\nAssertionError: far off'
    report = with_verdict(
        passing_report(),
        MLP,
        "fail",
        message="a gradient left the oracle",
        difference=Difference("gradient", "layers.0.weight", 1, 2, float("nan"), 1e-6, "worst at [3, 1]"),
        margin=float("inf"),
        ranks=[
            RankReport(1, "raised", trace, "step 2", ["overflow"]),
            RankReport(0, "raised", "RuntimeError: Connection reset by peer"),
            RankReport(2, "raised", "RuntimeError: Connection reset by peer"),
        ],
    )
    gathers = [f"#{index} all_gather 64 B float32 on [0,1]" for index in range(4)]
    report = with_verdict(
        report,
        HEAD,
        "timeout",
        message="no rank made progress for 5 s",
        ranks=[
            RankReport(0, "hung", "in wait", collectives=[*gathers[1:], "#4 reduce_scatter 64 B on [0,1]"]),
            RankReport(1, "hung", "in sleep", collectives=gathers),
        ],
    )
    sizes = [size * 2**20 for size in (4, 8, 12, 16, 20, 14, 9, 5)]
    chart = MemoryChart("Parameter memory", [f"layer {index}" for index in range(8)], sizes, 13 * 2**20)
    return with_verdict(report, PEAK, "fail", message="units stay whole after forward", chart=chart)


def hostile_report():
    """`HOSTILE` in every text that an implementation or a user controls, and megabytes of output."""
    report = passing_report(implementation=HOSTILE, selection=[HOSTILE], device_reason=HOSTILE)
    report.clauses[0] = replace(CLAUSES[0], text=HOSTILE, reason=HOSTILE)
    rank = RankReport(0, "hung", HOSTILE, HOSTILE + "x" * 3_000_000, [HOSTILE] * 500, [HOSTILE])
    return with_verdict(
        report,
        MLP,
        "timeout",
        id=MLP + HOSTILE,
        message=HOSTILE,
        repeat=HOSTILE,
        ranks=[rank],
        difference=Difference(HOSTILE, HOSTILE, 0, 0, float("-inf"), 0.0, HOSTILE),
        chart=MemoryChart(HOSTILE, [HOSTILE], [0], 0),
    )


def _case(case_id, clause, *features):
    return CaseResult(
        id=case_id,
        suite=case_id.split(".py")[0].removeprefix("suites/test_"),
        clauses=[clause],
        verdict=Verdict.PASS,
        seconds=0.5,
        world_size=2,
        features=list(features),
        repeat=f"fsdp-conformance run '{case_id}' --fsdp-impl acme --fsdp-seed 7",
    )
