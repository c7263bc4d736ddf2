"""Options and ini keys, as pytest parses them."""

import pytest

from fsdp_conformance.authoring.catalog import suite_cases, suite_names
from fsdp_conformance.plugin.options import Options
from fsdp_conformance.plugin.selection import Selection
from fsdp_conformance.ranks.capacity import default_jobs
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.trial.settings import Settings

INI = """
[pytest]
fsdp_impl = adapters/mine.py
fsdp_device = "CPU"
fsdp_backend = gloo
fsdp_report = out
fsdp_expect = known.toml
fsdp_timeout = 7.5
fsdp_seed = 3
fsdp_isolate = true
fsdp_suite = parity, uneven
fsdp_profile = core
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The options of a run that starts one folder below its ini file."""
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    monkeypatch.delenv("EXPECTTEST_ACCEPT", raising=False)

    def read(*arguments, ini="[pytest]"):
        (tmp_path / "pytest.ini").write_text(ini)
        config = pytest.Config.fromdictargs({}, ["--capture=no", *arguments])
        return Options.read(config)

    return read


@pytest.mark.parametrize("option", ["--fsdp-jobs=0", "--fsdp-jobs=many", "--fsdp-spec=99", "--fsdp-spec=one"])
def test_a_bad_number_names_its_option(read, option):
    with pytest.raises(SetupError, match=f"{option.partition('=')[0]} is"):
        read(option)


def test_defaults(read):
    assert read() == Options(Settings(jobs=default_jobs()), None, None, (), ())


def test_ini_keys_with_paths_relative_to_the_ini_file(read, tmp_path):
    settings = Settings(str(tmp_path / "adapters/mine.py"), "cpu", "gloo", 7.5, 3, True, jobs=default_jobs())
    paths = tmp_path / "out", tmp_path / "known.toml"
    assert read(ini=INI) == Options(settings, *paths, ("parity", "uneven"), ("core",))


def test_the_command_line_wins(read, tmp_path):
    options = read("--fsdp-seed=0", "--fsdp-impl=a.py", "--fsdp-report=here", "--fsdp-suite=tied", ini=INI)
    assert (options.settings.seed, options.settings.adapter, options.suites) == (0, "a.py", ("tied",))
    assert options.report == tmp_path / "below" / "here"


def test_isolate(read):
    assert read("--fsdp-isolate").settings.isolate


@pytest.mark.parametrize(
    "option", ["timeout=0", "timeout=nan", "timeout=5s", "seed=1.5", "shard=0/2", "shard=3/2", "shard=2"]
)
def test_bad_numbers(read, option):
    with pytest.raises(SetupError, match=f"--fsdp-{option.partition('=')[0]} is .* Give "):
        read(f"--fsdp-{option}")


def selected(options):
    return list(filter(Selection(options, suite_names()).wants, suite_cases()))


def test_selecting_by_name(read):
    cases = selected(read("--fsdp-suite=Uneven", "--fsdp-suite=parity"))
    assert cases == [c for c in suite_cases() if c.suite in ("uneven", "parity") and not c.missing_api]


def test_selecting_by_profile(read):
    cases = selected(read("--fsdp-profile=core"))
    assert 0 < len(cases) < len(suite_cases())
    assert all("core" in {clause.profile for clause in case.clauses} for case in cases)


@pytest.mark.parametrize(
    ("option", "meant"),
    [("--fsdp-suite=unevn", "uneven"), ("--fsdp-profile=cor", "core")],
    ids=["name", "profile"],
)
def test_misspelt_selection(read, option, meant):
    with pytest.raises(SetupError, match=f"Did you mean '{meant}'"):
        selected(read(option))
