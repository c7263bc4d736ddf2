import io
from contextlib import redirect_stdout
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from sample_reports import (
    CLAUSES,
    HEAD,
    HOSTILE,
    KEPT,
    MLP,
    PEAK,
    PRIMES,
    case_of,
    failing_report,
    hostile_report,
    narrowed,
    passing_report,
    with_verdict,
)

from fsdp_conformance.report.compare import compare
from fsdp_conformance.report.render import terminal
from fsdp_conformance.report.render.junit import render_junit
from fsdp_conformance.report.render.markdown import escape, render_summary
from fsdp_conformance.report.render.pictures import plot_memory
from fsdp_conformance.report.render.scoreboard import render_scoreboard
from fsdp_conformance.report.results import MemoryChart, RankReport
from fsdp_conformance.report.standing import profile_standings
from fsdp_conformance.report.text import one_line
from fsdp_conformance.spec.difference import Difference
from fsdp_conformance.spec.verdicts import Verdict

BY_ID = {clause.id: clause for clause in CLAUSES}
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.mark.parametrize(
    ("report", "status"),
    [
        (passing_report(), "conformant"),
        (with_verdict(passing_report(), KEPT, "unsupported"), "conformant"),
        (with_verdict(passing_report(), MLP, "fail", expected=[Verdict.FAIL]), "fails"),
        (with_verdict(passing_report(), MLP, "unsupported"), "partly declined"),
        (with_verdict(passing_report(), MLP, "not-run"), "incomplete"),
        (with_verdict(passing_report(), MLP, "error"), "incomplete"),
        (with_verdict(passing_report(), PRIMES, "unsupported", features=["compile"]), "incomplete"),
        (narrowed(passing_report(), MLP, PRIMES), "incomplete"),
        (narrowed(passing_report(), HEAD), "not selected"),
    ],
)
def test_core_is_conformant_only_when_fully_shown(report, status):
    assert profile_standings(report)[0].status == status


def test_header_names_the_run():
    assert terminal.header_lines(passing_report().run) == [
        "fsdp implementation: acme 1.2.0",
        "fsdp versions: Acme_Lib 0.16.1rc1, python 3.11.7, torch 2.13.0+cpu, spec 1.0",
        "fsdp device: cpu (no real accelerator was found)",
        "fsdp backend: gloo, seed 7",
    ]


def test_summary_has_totals_profiles_and_broken_clauses():
    lines = terminal.summary_lines(failing_report())
    assert lines[0].split()[1:] == ["pass", "unsupported", "fail", "timeout", "seconds"]
    assert lines[6].split() == ["total", "2", "1", "2", "1", "3.0"]
    assert "profile core: fails (2 pass, 1 fail)" in lines
    assert "  parity.gradients (1 of 2 cases): Gradients equal the oracle's." in lines


def test_explanation_puts_the_root_cause_first_and_folds_its_echoes():
    text = terminal.explain(case_of(failing_report(), MLP), BY_ID)
    in_order = ["verdict: fail", "Gradients equal", "layers.0.weight on rank 1 after 2 steps: error nan"]
    in_order += ["rank 1 raised (root cause)", "far off", "ranks 0, 2 raised", "--fsdp-seed 7"]
    assert sorted(in_order, key=text.index) == in_order
    assert text.count("Connection reset") == 1


def test_ranks_that_fail_at_one_line_show_their_frames_once():
    ranks = [RankReport(n, "raised", f"Traceback\n  File engine.py\nMismatch: by {n}\n") for n in range(3)]
    unnamed = Difference("output", "", rank=0, step=1, error=1.0, tolerance=0.0)
    report = with_verdict(passing_report(), MLP, "fail", ranks=ranks, difference=unnamed)
    text = terminal.explain(case_of(report, MLP), BY_ID)
    assert text.count("engine.py") == 1 and "Mismatch: by 2" in text
    assert "output on rank 0 after 1 step: error 1, must be bit for bit" in text


def test_explanation_of_a_hang_and_of_too_much_memory():
    hang = terminal.explain(case_of(failing_report(), HEAD), BY_ID)
    assert "#4 reduce_scatter" in hang and "root cause" not in hang
    assert "peak 20 MiB at layer 4, bound 13 MiB" in terminal.explain(case_of(failing_report(), PEAK), BY_ID)


def test_hostile_text_cannot_drive_the_terminal(command):
    for words in (["report", "--explain"], ["gate"], ["compare"]):
        out = command(*words, hostile_report())[1]
        assert "window.hacked" in out and out.replace("\n", "").isprintable() and len(out) < 20_000


def test_an_ascii_terminal_gets_escapes(command):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as stream:
        command("report", passing_report(implementation="zo\xeb"))
    assert b"zo\\xeb" in stream.buffer.getvalue()


def junit_outcomes(report):
    root = ElementTree.fromstring(render_junit(report).encode())
    tags = {case.get("name"): [child.tag for child in case] for case in root.iter("testcase")}
    return root, {name: set(children) - {"properties", "system-out"} for name, children in tags.items()}


def test_junit_carries_verdicts_clauses_and_totals():
    root, outcomes = junit_outcomes(with_verdict(failing_report(), PRIMES, "error"))
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["6", "3", "1", "1"]
    assert outcomes["test_step"] == {"skipped"} and outcomes["test_kept_whole"] == set()
    hang = root.find(".//testcase[@name='test_head']")
    facts = {item.get("name"): item.get("value") for item in hang.iter("property")}
    assert facts == {"verdict": "timeout", "clause": "tied.shared", "symptom": "loud"}
    assert "Tied weights stay tied." in hang.find("failure").text


def test_junit_follows_the_expectations_of_the_run():
    report = with_verdict(passing_report(expectations="e.toml"), HEAD, "fail", expected=[Verdict.FAIL])
    outcomes = junit_outcomes(with_verdict(report, PRIMES, "pass", expected=[Verdict.FAIL]))[1]
    assert outcomes["test_head"] == {"skipped"}
    assert outcomes["test_primes"] == outcomes["test_step"] == {"failure"}


@pytest.mark.parametrize("report", [passing_report(interrupted="Ctrl-C"), narrowed(passing_report())])
def test_junit_of_an_unfinished_or_empty_run_is_not_green(report):
    assert junit_outcomes(report)[0].get("errors") == "1"


def test_junit_stays_valid_with_hostile_text():
    assert "</script><script>" in junit_outcomes(hostile_report())[0].find(".//failure").text


def test_markdown_summary_names_what_failed():
    page = MARKDOWN.render(render_summary(failing_report()))
    assert "<td>core</td>\n<td><strong>fails</strong></td>" in page
    assert f"<td>{MLP}</td>" in page and "Tied weights stay tied." in page and PRIMES not in page


def test_markdown_shows_hostile_text_literally():
    (paragraph,) = MARKDOWN.parseInline(escape(HOSTILE))
    assert [(token.type, token.content) for token in paragraph.children] == [("text", one_line(HOSTILE, 300))]
    for text in (render_summary(hostile_report()), render_scoreboard(compare([hostile_report()] * 2))):
        page = MARKDOWN.render(text)
        assert not any(tag in page for tag in ("<script", "<img", "<a ", "<em>", "<pre>", "<!--"))


def test_a_long_memory_series_keeps_its_peak():
    values = [1] * 5000
    values[3333] = 9
    plot = plot_memory(MemoryChart("memory", [], values, bound=5))
    assert len(plot.points) <= 200
    (peak,) = [point for point in plot.points if point.over]
    assert peak.label == "3333" and plot.top <= peak.y < plot.bound_y < plot.points[0].y
