"""Holds this version to what a release offered and stored. `record.py` made the data with that release."""

import importlib
import json
import shutil
from pathlib import Path

import engine_states
import interface
import pytest
import torch
from inner_runs import run_pytest
from torch.testing import assert_close

import reference_impl as fsdp
from fsdp_conformance import FSDPTest, features_in_spec
from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.authoring.description import describe
from fsdp_conformance.cli import main
from fsdp_conformance.importing import import_source
from fsdp_conformance.report.encoding import to_json
from fsdp_conformance.report.storage import read_report
from fsdp_conformance.session.run_info import spec_clauses

RELEASE = Path(__file__).with_name("0.1.0")


def released(part):
    return json.loads((RELEASE / f"{part}.json").read_text())


def takes_every_call(now, then):
    """Arguments keep their names, places and defaults, and new ones are optional."""
    if not isinstance(then, list) or not isinstance(now, list):
        return then is None or now == then
    places = [[name for name, kind, _ in each if kind.startswith("POSITIONAL")] for each in (now, then)]
    added = [argument for argument in now if argument not in then]
    return (
        places[0][: len(places[1])] == places[1]
        and all(argument in now for argument in then)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_public_names_keep_their_arguments():
    now = interface.names()
    names = released("names").items()
    assert [name for name, then in names if name not in now or not takes_every_call(now[name], then)] == []


def test_every_module_still_imports():
    optional = ("deepspeed", "lightning")
    for name in released("modules"):
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            assert error.name.partition(".")[0] in optional


def test_options_stay():
    now = interface.options()
    assert [
        (at, flag) for at, flags in released("options").items() for flag in flags if flag not in now[at]
    ] == []


def test_ids_stay():
    now, then = interface.ids(), released("ids")
    assert holds(now["cases"], then["cases"]) and holds(now["clauses"], then["clauses"])
    assert set(then["adapters"]) <= set(now["adapters"]) and set(then["mutants"]) <= set(now["mutants"])


def test_spec_1_is_what_was_released():
    then = released("ids")
    assert {case.id for case in suite_cases() if case.in_spec(1)} == set(then["cases"])
    assert set(spec_clauses(1)) == set(then["clauses"])
    features = {value for name, value in released("names").items() if ":Feature." in name}
    assert set(map(str, features_in_spec(1))) == features


def test_a_subclass_claims_what_it_did():
    assert interface.claims() == released("claims")


def test_the_report_opens_whole_and_renders(tmp_path):
    assert holds(to_json(read_report(RELEASE)), released("report"))
    assert main(["report", str(RELEASE), "--explain", "--output", str(tmp_path)]) == 0
    assert "test_one_rank_skips_a_unit" in (tmp_path / "report.html").read_text()


def test_the_gate_decides_as_it_did(capsys):
    gate = ["gate", str(RELEASE), "--profile", "clipping"]
    assert main(gate) == 1 and "test_infinity_norm_empty_w4" in capsys.readouterr().out
    assert main([*gate, "--expect", str(RELEASE / "expected.toml")]) == 0
    assert "spec 1" in capsys.readouterr().out


def test_a_vendors_job_stays_green(tmp_path):
    """The generated adapter, with recorded refusals in the expectations file."""
    shutil.copy(RELEASE / "vendor_adapter.py", tmp_path)
    options = ("--fsdp-impl=vendor_adapter.py", "--fsdp-spec=1", "--fsdp-device=cpu", "--fsdp-report=out")
    run = run_pytest(
        tmp_path, *options, f"--fsdp-expect={RELEASE / 'vendor_expected.toml'}", "--fsdp-suite=uneven"
    )
    assert run.status == 0, run.output
    assert set(run.verdicts.values()) == {"pass", "refused", "unsupported"}
    assert run.report["run"]["spec_version"] == "1" and run.report["catalog"] == released("ids")["cases"]


@pytest.mark.parametrize(
    ("adapter", "verdict"),
    [("reference", "pass"), ("fsdp_conformance.mutants:last_rank_weighs_less", "fail")],
)
def test_the_fuzzers_file_runs(run_case, adapter, verdict):
    finding = import_source(str(RELEASE / "fuzz_finding.py")).TestFinding
    assert describe(finding, "test_finding").clauses[0].id == "fuzz.correct"
    assert run_case(finding, "test_finding", adapter).verdict == verdict


class TestEngineFiles(FSDPTest):
    def plain_after(self, steps):
        model = engine_states.plain_model()
        optimizer = engine_states.optimizer_for(model)
        for _ in range(steps):
            engine_states.train(model, optimizer)
        return model.state_dict()

    def test_training_resumes_from_the_checkpoint(self):
        model = engine_states.sharded(engine_states.plain_model())
        optimizer = engine_states.optimizer_for(model)
        fsdp.load_checkpoint(RELEASE / "checkpoint", model, optimizer)
        engine_states.train(model, optimizer)
        assert_close(fsdp.full_state_dict(model), self.plain_after(2))

    def test_the_local_state_loads(self):
        model = engine_states.sharded(engine_states.plain_model())
        fsdp.load_local_state_dict(model, torch.load(RELEASE / f"local-state-{self.rank}.pt"))
        assert_close(fsdp.full_state_dict(model), self.plain_after(1))
