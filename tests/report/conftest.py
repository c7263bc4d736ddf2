import argparse
import importlib
import itertools

import pytest

from fsdp_conformance.report.results import Report
from fsdp_conformance.report.storage import write_reports


@pytest.fixture
def command(tmp_path, capsys):
    """Runs a subcommand and returns its exit code and output. A `Report` stands for its stored folder."""
    folders = (tmp_path / f"run{number}" for number in itertools.count())

    def as_argument(word):
        if not isinstance(word, Report):
            return str(word)
        folder = next(folders)
        write_reports(word, folder)
        return str(folder)

    def run(name, *words):
        module, parser = (
            importlib.import_module(f"fsdp_conformance.cli.{name}"),
            argparse.ArgumentParser(),
        )
        module.add_arguments(parser)
        return module.run(parser.parse_args([as_argument(word) for word in words])), capsys.readouterr().out

    return run


@pytest.fixture
def expectations_file(tmp_path):
    """Writes a file with one entry for each argument, adding a reason where there is none."""

    def write(*entries):
        tables = [entry if "reason" in entry else f'{entry}\nreason = "known"' for entry in entries]
        path = tmp_path / "expected.toml"
        path.write_text("format = 1\n" + "".join(f"\n[[expect]]\n{table}\n" for table in tables))
        return path

    return write
