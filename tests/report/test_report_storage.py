import json
import math
import os
import subprocess
import sys
from dataclasses import MISSING, fields
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from sample_reports import HEAD, MLP, case_of, failing_report, hostile_report, passing_report

from fsdp_conformance.report import results as model
from fsdp_conformance.report import storage
from fsdp_conformance.report.encoding import from_json, schema_text, to_json
from fsdp_conformance.report.folder import prepare_folder
from fsdp_conformance.spec.clause import Level
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.verdicts import Verdict

STORED = Path(__file__).parent / "stored"
FILES = ["junit.xml", "report.html", "report.json", "summary.md"]


def test_a_report_survives_storage(tmp_path):
    report = failing_report()
    storage.write_reports(report, tmp_path)
    assert sorted(os.listdir(tmp_path)) == FILES
    again = storage.read_report(tmp_path)
    assert repr(again) == repr(report)  # NaN differs from itself


def test_results_cross_a_process_boundary_as_plain_data():
    report = failing_report()
    case = case_of(report, HEAD)
    assert from_json(model.CaseResult, json.loads(json.dumps(to_json(case)))) == case
    assert from_json(model.RunInfo, to_json(report.run)) == report.run
    assert type(to_json(case)["verdict"]) is str


@pytest.mark.parametrize("build", [failing_report, hostile_report])
def test_json_is_strict_small_and_meets_the_schema(tmp_path, build):
    storage.write_reports(build(), tmp_path)
    data = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    json.dumps(data, ensure_ascii=False).encode("utf-8")  # raises on a lone surrogate
    Draft202012Validator(json.loads(schema_text())).validate(data)
    assert all((tmp_path / name).stat().st_size < 100_000 for name in FILES)


def test_schema_describes_the_model_field_for_field(command):
    schema = json.loads(command("report", "--schema")[1])
    Draft202012Validator.check_schema(schema)
    objects = {name: part for name, part in schema["$defs"].items() if "properties" in part}
    for name, part in {**objects, "Report": schema}.items():
        own = fields(getattr(model, name))
        assert set(part["properties"]) == {field.name for field in own}
        required = {f.name for f in own if f.default is MISSING and f.default_factory is MISSING}
        assert set(part["required"]) - {"schema"} == required
    assert schema["$defs"]["Verdict"]["enum"] == sorted(Verdict)
    assert schema["$defs"]["Level"]["enum"] == sorted(Level)


def test_format_1_files_keep_opening(command):
    case = case_of(storage.read_report(STORED / "format1.json"), MLP)
    assert case.verdict is Verdict.FAIL and math.isnan(case.difference.error) and case.margin == math.inf
    code, out = command(
        "gate", STORED / "format1.json", "--profile", "all", "--expect", STORED / "format1.toml"
    )
    assert code == 0 and "no regression" in out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "copy.json"
    path.write_text((STORED / "format1.json").read_text(), encoding=encoding, newline="\r\n")
    assert repr(storage.read_report(path)) == repr(storage.read_report(STORED / "format1.json"))


DAMAGE = {
    "empty": (lambda text: "", "is empty"),
    "truncated": (lambda text: text[: len(text) // 2], "truncated"),
    "html": (lambda text: "<!doctype html>", "not an fsdp-conformance report"),
    "foreign": (lambda text: '{"tests": []}', "not an fsdp-conformance report"),
    "newer": (lambda text: '{"schema": 2}', "schema 2 is newer.*Upgrade"),
    "no run": (lambda text: '{"schema": 1}', "missing required field `run`"),
    "verdict": (lambda text: text.replace('"timeout"', '"timeot"'), r"'timeot'.*cases\[3\].verdict"),
    "type": (lambda text: text.replace('"seed": 7', '"seed": "7"'), "Expected `int`.*run.seed"),
    "twice": (lambda text: text.replace(f'"id": "{HEAD}"', f'"id": "{MLP}"'), "2 times"),
    "bare nan": (lambda text: text.replace('"NaN"', "NaN"), "NaN must be written in quotes"),
    "deep": (lambda text: '{"a":' * 100_000, "not a valid report|truncated"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_report_is_named_with_its_cause(tmp_path, kind):
    damage, cause = DAMAGE[kind]
    path = tmp_path / "bad.json"
    path.write_text(damage((STORED / "format1.json").read_text()))
    with pytest.raises(SetupError, match=rf"bad\.json: .*({cause})"):
        storage.read_report(path)


def test_keys_of_a_later_release_are_ignored(tmp_path):
    data = to_json(passing_report())
    data["run"]["rack"] = data["cases"][0]["energy"] = 3
    (tmp_path / "report.json").write_text(json.dumps(data))
    assert storage.read_report(tmp_path) == passing_report()


def test_an_oversized_report_is_refused(tmp_path):
    path = tmp_path / "report.json"
    with path.open("wb") as file:
        file.truncate(storage.MAX_REPORT_BYTES + 1)
    with pytest.raises(SetupError, match="limit is 256 MiB"):
        storage.read_report(path)


def test_a_killed_run_leaves_no_earlier_report_to_gate(tmp_path):
    storage.write_reports(passing_report(), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    prepare_folder(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["notes.txt", "previous"]
    assert storage.read_report(tmp_path / "previous") == passing_report()
    with pytest.raises(SetupError, match="Was the run killed"):
        storage.read_report(tmp_path)


@pytest.mark.parametrize("folder", ["file", "file/below"])
def test_an_unusable_folder_is_noticed_before_the_run(tmp_path, folder):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="cannot write reports there"):
        prepare_folder(tmp_path / folder)


def test_ctrl_c_while_writing_leaves_whole_files(tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    storage.write_reports(passing_report(), tmp_path)
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        storage.write_reports(failing_report(), tmp_path)
    assert sorted(os.listdir(tmp_path)) == FILES
    assert storage.read_report(tmp_path) == passing_report()


def test_reports_need_no_torch():
    code = "import sys; from fsdp_conformance.cli import compare, expect, gate, report; "
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
