"""JUnit XML. A case is red here exactly when it failed the run; its verdict and clauses are properties."""

from collections.abc import Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from fsdp_conformance.report.expectations import objected_ids
from fsdp_conformance.report.render.terminal import explain
from fsdp_conformance.report.results import CaseResult, ClauseInfo, Report
from fsdp_conformance.report.standing import by_suite
from fsdp_conformance.report.symptoms import symptom
from fsdp_conformance.report.text import clip, one_line, printable
from fsdp_conformance.report.wording import implementation_name, rank_output, run_facts
from fsdp_conformance.spec.verdicts import Verdict

_MAX_TEXT = 30_000


def render_junit(report: Report) -> str:
    clauses = {clause.id: clause for clause in report.clauses}
    objected = objected_ids(report)
    root = _element("testsuites", name=f"fsdp-conformance: {implementation_name(report.run)}")
    for name, cases in by_suite(report.cases).items():
        suite = _element("testsuite", name=name, timestamp=report.run.started)
        suite.append(_properties(list(run_facts(report.run).items())))
        suite.extend([_testcase(case, clauses, case.id in objected) for case in cases])
        root.append(suite)
    if problem := _run_problem(report):
        suite = _element("testsuite", name="run")
        suite.append(_element("testcase", classname="run", name="finished", time="0"))
        suite[0].append(_element("error", type="incomplete", message=one_line(problem)))
        root.append(suite)
    for element in (root, *root):
        _add_totals(element)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _run_problem(report: Report) -> str:
    """What would make a CI page green for the wrong reason."""
    if report.run.interrupted:
        return f"The run ended early: {report.run.interrupted}"
    return "" if any(case.verdict.is_judged for case in report.cases) else "No case was judged."


def _testcase(case: CaseResult, clauses: Mapping[str, ClauseInfo], objected: bool) -> Element:
    address, bracket, parameters = case.id.partition("[")
    owner, _, name = address.rpartition("::")
    classname = owner.replace(".py", "").replace("/", ".").replace("::", ".")
    element = _element(
        "testcase", classname=classname, name=name + bracket + parameters, time=f"{case.seconds:.3f}"
    )
    facts = [("verdict", case.verdict.value), *(("clause", clause) for clause in case.clauses)]
    facts += [("expected", verdict.value) for verdict in case.expected]
    facts += [("symptom", symptom(case))] if symptom(case) else []
    if case.verdict is Verdict.REFUSED:
        facts.append(("refusal", "declared" if case.declared else "undeclared"))
    element.append(_properties(facts))
    summary = one_line(f"{case.verdict}: {case.message}" if case.message else case.verdict.value)
    if objected:
        tag = "error" if case.verdict is Verdict.ERROR else "failure"
        message = f"unexpected {summary}" if case.expected else summary
        element.append(_element(tag, explain(case, clauses), type=case.verdict.value, message=message))
        if output := rank_output(case):
            element.append(_element("system-out", output))
    elif case.verdict.is_failure:
        reason = one_line(f"expected {case.verdict}: {case.expected_reason}")
        element.append(_element("skipped", explain(case, clauses), message=reason))
    elif not case.verdict.is_judged:
        element.append(_element("skipped", message=summary))
    elif case.verdict is not Verdict.PASS:
        element.append(_element("system-out", explain(case, clauses)))
    return element


def _properties(facts: list[tuple[str, str]]) -> Element:
    element = Element("properties")
    element.extend([_element("property", name=name, value=value) for name, value in facts])
    return element


def _element(tag: str, text: str = "", **attributes: str) -> Element:
    element = Element(tag, {name: printable(value) for name, value in attributes.items()})
    element.text = printable(clip(text, _MAX_TEXT))
    return element


def _add_totals(element: Element) -> None:
    tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for attribute, tag in tags.items():
        element.set(attribute, str(sum(1 for _ in element.iter(tag))))
    element.set("time", f"{sum(float(case.attrib['time']) for case in element.iter('testcase')):.3f}")
