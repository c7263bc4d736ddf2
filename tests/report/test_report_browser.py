import shutil

import pytest
from sample_reports import HEAD, MLP, PEAK, PRIMES, failing_report, hostile_report, passing_report

from fsdp_conformance.report.storage import write_reports

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH (apt-get install chromium)")

#: The lowest WCAG contrast ratio of any visible text against what lies behind it.
LOWEST_CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (value) => ((value / 255 + 0.055) / 1.055) ** 2.4;
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const behind = (element) => {
    const colour = channels(getComputedStyle(element).backgroundColor);
    return colour[3] === 0 ? behind(element.parentElement) : colour;
  };
  return Math.min(...[...document.querySelectorAll("body *")].filter((e) => e.checkVisibility()).map((e) => {
    const ratio = light(channels(getComputedStyle(e).color)) / light(behind(e));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs playwright, from the `test` extra")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and fails the test if the page has an error or fetches anything."""
    problems = []

    def open_page(report, **options):
        write_reports(report, tmp_path)
        address = (tmp_path / "report.html").as_uri()
        page = browser.new_page(**options)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url == address or problems.append(request.url))
        page.goto(address)
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert problems == []


def visible_cases(page):
    return set(page.locator(".clause:not([hidden]) li:not([hidden]) .about > code").all_text_contents())


def test_failures_explain_themselves_without_a_script(show):
    page = show(failing_report(), java_script_enabled=False)
    text = page.inner_text("body")
    in_order = ["core: fails", "Gradients equal", "layers.0.weight", "far off", f"run '{MLP}'", "Padding"]
    assert sorted(in_order, key=text.index) == in_order
    assert page.get_by_role("img", name="peak 20 MiB at layer 4").is_visible()
    assert page.locator("circle.over").count() == 3
    assert page.locator(".lanes mark").all_inner_texts() == ["#4 reduce_scatter 64 B on [0,1]"]


def test_search_and_filters(show):
    page = show(failing_report())
    for words, cases in [("LAYERS.0 nan", {MLP}), ("padding never", {PRIMES}), ("nothing like it", set())]:
        page.fill("#search", words)
        assert visible_cases(page) == cases
    assert page.inner_text("#shown") == "Nothing matches."
    page.click("#clear")
    page.select_option("#verdict", "objected")
    assert visible_cases(page) == {MLP, HEAD, PEAK}
    page.click("a[data-profile=tied]")
    assert visible_cases(page) == {HEAD}


def test_a_failure_is_found_and_its_command_taken_by_keyboard_alone(show):
    page = show(failing_report())
    page.keyboard.press("/")
    page.keyboard.type("test_peak")
    assert visible_cases(page) == {PEAK}
    for _ in range(4):
        page.keyboard.press("Tab")
    assert "memory.peak" in page.inner_text(":focus-visible")
    page.keyboard.press("Enter")
    assert not page.locator("svg").is_visible()
    for key in ("Space", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert PEAK in page.evaluate("getSelection().toString()")


@pytest.mark.parametrize(("scheme", "background"), [("light", "255, 255, 255"), ("dark", "18, 22, 27")])
def test_both_colour_schemes_are_readable_on_a_phone(show, scheme, background):
    page = show(failing_report(), color_scheme=scheme, viewport={"width": 380, "height": 700})
    assert background in page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_hostile_text_stays_text(show):
    page = show(hostile_report(), bypass_csp=True)
    assert page.evaluate("[window.hacked, document.scripts.length, document.images.length]") == [None, 1, 0]
    assert "<script>window.hacked=1</script>" in page.inner_text("pre.message")


def test_a_run_without_cases_says_so(show):
    report = passing_report(interrupted="Ctrl-C")
    report.cases.clear()
    text = show(report).inner_text("body")
    assert "ended early: Ctrl-C" in text and "No case ran." in text and "conformant" not in text
