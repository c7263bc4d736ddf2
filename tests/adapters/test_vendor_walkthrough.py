"""Follows the vendor's guide as a new user would: in an empty folder, with the project installed."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = "".join((ROOT / "docs" / name).read_text() for name in ("for-vendors.md", "own-model.md"))
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", PAGE, flags=re.DOTALL | re.MULTILINE)
COMMANDS = [line for language, text in BLOCKS if language == "sh" for line in text.splitlines()]
LONG_RUN = "suites/test_parity.py::TestParity::test_long_run"
#: The page's commands run as they stand, on a few cases of each selection.
NARROWED = "--fsdp-device cpu -k 'long_run or local_numel_w2 or (YourModel and training_w2)'"
SOURCES = ("fsdp_conformance", "reference_impl", "suites", "examples")
TOP_FILES = ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE")


class User:
    """An environment of its own that borrows this one's libraries, but not its copy of the project."""

    def __init__(self, home, repository):
        self.folder, environment = home / "work", home / "venv"
        self.folder.mkdir()
        venv.create(environment, symlinks=True)
        site = sysconfig.get_path("purelib", vars={"base": str(environment)})
        Path(site, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        for tool in ("pip", "pytest"):
            script = environment / "bin" / tool
            script.write_text(f'#!/bin/sh\nexec "{environment}/bin/python" -m {tool} "$@"\n')
            script.chmod(0o755)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "PYTHONPATH"))}
        self.variables = inherited | {
            "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "REPO": str(repository),
            "PYTEST_ADDOPTS": NARROWED,
            "PIP_NO_INDEX": "1",
            "PIP_NO_DEPS": "1",
            "PIP_NO_COMPILE": "0",  # pip reads its --no-* switches the other way round
            "PIP_NO_BUILD_ISOLATION": "0",
            "PIP_IGNORE_INSTALLED": "1",
        }

    def run(self, command):
        done = subprocess.run(
            ["sh", "-c", command], cwd=self.folder, env=self.variables, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def report(self, name):
        return json.loads((self.folder / name / "report.json").read_text())

    def verdicts(self, name):
        return {case["id"]: case["verdict"] for case in self.report(name)["cases"] if case["seconds"]}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed: the checkout may have changes, or no git history at all."""
    folder = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in TOP_FILES:
        shutil.copy(ROOT / name, folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Snapshot")):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(command, cwd=repository, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def test_every_command_of_the_page(repository, tmp_path):
    user = User(tmp_path, repository)
    for language, text in BLOCKS:
        if language == "python" and (named := re.match(r"# (\w+\.py)\n", text)):
            (user.folder / named[1]).write_text(text)
    outputs = {command: user.run(command) for command in COMMANDS}

    assert user.verdicts("out") == {LONG_RUN: "pass"}
    assert all("1 passed" in text for command, text in outputs.items() if command.startswith("pytest"))
    acme = user.report("out-acme")
    assert acme["run"]["versions"]["acme-fsdp"] == "1.0"
    assert [case["verdict"] for case in acme["cases"] if case["clauses"] == ["acme.local-numel"]] == ["pass"]
    assert user.verdicts("out-acme")[LONG_RUN] == "pass"
    assert user.verdicts("out-model") == {"suites/test_models.py::TestYourModel::test_training_w2": "pass"}
    assert user.report("out-model")["run"]["model"].endswith("my_model.py:make")
    assert len(user.report("out-model")["own"]) == 5


def test_a_wheel_has_the_cases_of_a_checkout(repository, wheel, tmp_path):
    from fsdp_conformance.authoring.catalog import suite_cases

    user = User(tmp_path, repository)
    user.run(f"pip install '{wheel}'")
    assert str(tmp_path) in user.run("python -c 'import fsdp_conformance as f; print(f.__file__)'")
    user.run("fsdp-conformance run --fsdp-report out")
    assert user.verdicts("out")[LONG_RUN] == "pass"
    report = user.report("out")
    assert {*report["catalog"], *report["newer_cases"]} == {case.id for case in suite_cases()}


def test_the_wheel_claims_only_its_own_names(wheel):
    names = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {
        "fsdp_conformance",
        "fsdp_conformance_check.pth",
        "reference_impl",
    }
