"""Holds the manual to the code: its links, its commands, its signatures and what it counts."""

import inspect
import re
import shlex
from collections import Counter
from pathlib import Path

import pytest
import tomlkit

import fsdp_conformance
from fsdp_conformance import Adapter, Sharded
from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.cli import _parser
from fsdp_conformance.mutants.bugs import bugs
from fsdp_conformance.mutants.catalog import entries
from fsdp_conformance.probes.order import LINKS
from fsdp_conformance.probes.values import VALUES
from fsdp_conformance.trial.job import Mode

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
NUMBERS = dict(
    enumerate(["no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"])
)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def says(page, words):
    return words.lower() in " ".join((ROOT / "docs" / page).read_text().lower().split())


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    names = [str(page.relative_to(ROOT)) for page in PAGES if page.name != "README.md"]
    assert [name for name in names if f"({name})" not in readme] == []


def test_command_lines_parse():
    """Some commands have parsers of their own, and lines with brackets are synopses."""
    manual = "".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    lines = re.findall(
        r"^(?:\$ )?fsdp-conformance (?!run|races|check|estimate)([^\[\n>]*)(?:$|>)", manual, re.MULTILINE
    )
    assert len(lines) > 20
    for line in lines:
        words = shlex.split(line, comments=True)
        assert _parser(words[0]).parse_args(words).handler, line


@pytest.mark.parametrize("base", [Adapter, Sharded])
def test_each_adapter_method_has_its_signature(base):
    def written(name, method):
        signature = inspect.signature(method)
        parameters = [p.replace(annotation=p.empty) for p in list(signature.parameters.values())[1:]]
        return f"`{name}{inspect.Signature(parameters)}"

    methods = [pair for pair in inspect.getmembers(base, inspect.isfunction) if pair[0] != "__init__"]
    assert [text for pair in methods if not says("adapters.md", text := written(*pair))] == []


def test_each_public_class_has_a_docstring():
    names = set(fsdp_conformance.__all__) - {"ModelFactory"}  # an alias, which Python 3.10 takes for a class
    classes = [getattr(fsdp_conformance, name) for name in names]
    sources = {cls.__name__: inspect.getsource(cls) for cls in classes if inspect.isclass(cls)}
    assert [
        name for name, source in sources.items() if not re.search(r'^class .*:\n +"""', source, re.MULTILINE)
    ] == []


def test_the_changelog_starts_with_this_version():
    version = tomlkit.parse((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


def test_how_many_gpus_the_cases_need():
    sizes = Counter(case.world_size for case in suite_cases() if case.mode not in (Mode.THREAD, Mode.FAKE))
    large = sorted(size for size in sizes if size > 4)
    assert says("devices.md", f"{NUMBERS[sum(sizes[size] for size in large)]} cases need more than four GPUs")
    assert says("devices.md", f"{NUMBERS[sizes[6]]} have 6 ranks, and {NUMBERS[sizes[8]]} has 8")
    assert says("reports.md", f"| 4 | 1 to 4 | {', '.join(map(str, large))} |")


def test_the_extras_that_add_cases():
    marks = re.findall(
        r'needs_extra\("([\w-]+)"', "".join(f.read_text() for f in (ROOT / "suites").glob("*.py"))
    )
    table = (ROOT / "docs" / "running.md").read_text().partition("### Extras")[2].partition("###")[0]
    assert set(re.findall(r"^\| `([\w-]+)`", table, re.MULTILINE)) == set(marks)


def test_the_count_of_probes():
    assert says("devices.md", f"runs {len(LINKS) + len(VALUES)} small programs")


def test_the_counts_of_mutants():
    mutants = [entry for entry in entries().values() if entry.clause]
    variants = [entry for entry in entries().values() if not entry.clause]
    quick = [sum(entry.quick for entry in group) for group in (mutants, variants)]
    assert says("proof.md", f"more than {len(mutants) // 100 * 100} mutants")
    assert says("proof.md", f"{quick[0]} mutants and {quick[1]} variants")
    assert says("proof.md", f"each of {len({entry.kind for entry in mutants} - {''})} kinds")
    assert says("proof.md", f"The other {NUMBERS[len(variants) - 1]} also pass")
    assert [entry.name for entry in variants if not says("proof.md", f"| `{entry.name}` |")] == []


def test_the_counts_of_bugs():
    reports = list(bugs().values())
    blind = [bug.caught_blind for bug in reports if bug.batch]
    assert says("proof.md", f"has {len(reports)} public reports")
    assert says("proof.md", f"the {sum(not (bug.batch or bug.left_out) for bug in reports)} reports outside")
    assert says("proof.md", f"{NUMBERS[sum(bool(bug.left_out) for bug in reports)]} reports are left out")
    assert says("../README.md", f"caught {sum(blind)} of {len(blind)} reports")
