"""Opens what each release stored, and runs the adapter that it generated. `record.py` made the data."""

import json
import shutil
from pathlib import Path

import engine_states
import pytest
import torch
from inner_runs import run_pytest
from torch.testing import assert_close

import reference_impl as fsdp
from fsdp_conformance import FSDPTest, grid
from fsdp_conformance.authoring.catalog import suite_cases
from fsdp_conformance.cli import main
from fsdp_conformance.report.encoding import to_json
from fsdp_conformance.report.storage import read_report
from fsdp_conformance.spec.versions import NEWEST, retired

HERE = Path(__file__).parent
#: The commit of each release, with its version of the spec.
RELEASES = {"c57b9a5": 1, "2c93f1d": 2}
each_release = pytest.mark.parametrize("release", [HERE / name for name in RELEASES], ids=list(RELEASES))


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@each_release
def test_the_report_opens_whole_and_renders(release, tmp_path):
    assert holds(to_json(read_report(release)), json.loads((release / "report.json").read_text()))
    assert main(["report", str(release), "--explain", "--output", str(tmp_path)]) == 0
    assert "test_one_rank_skips_a_unit" in (tmp_path / "report.html").read_text()


@each_release
def test_the_gate_decides_as_it_did(release, capsys):
    gate = ["gate", str(release), "--profile", "clipping"]
    assert main(gate) == 1 and "test_infinity_norm_empty_w4" in capsys.readouterr().out
    assert main([*gate, "--expect", str(release / "expected.toml")]) == 0
    assert f"spec {RELEASES[release.name]}" in capsys.readouterr().out


@each_release
def test_a_vendors_job_stays_green(release, tmp_path):
    """The generated adapter, with recorded refusals in the expectations file."""
    shutil.copy(release / "vendor_adapter.py", tmp_path)
    spec = RELEASES[release.name]
    options = (
        "--fsdp-impl=vendor_adapter.py",
        f"--fsdp-spec={spec}",
        "--fsdp-device=cpu",
        "--fsdp-report=out",
    )
    run = run_pytest(
        tmp_path, *options, f"--fsdp-expect={release / 'vendor_expected.toml'}", "--fsdp-suite=uneven"
    )
    assert run.status == 0, run.output
    assert set(run.verdicts.values()) == {"pass", "refused", "unsupported"}
    assert run.report["run"]["spec_version"] == str(spec)


@each_release
def test_the_version_of_the_spec_selects_the_released_cases(release):
    released = json.loads((release / "report.json").read_text())["catalog"].keys()
    now = {case.id for case in suite_cases() if case.in_spec(RELEASES[release.name])}
    assert {name for name in released - retired() if "::test_row_" not in name} <= now
    assert now <= released or RELEASES[release.name] == NEWEST


def test_a_stored_state_of_the_scaler_loads():
    scaler = fsdp.ShardedGradScaler("cpu")
    scaler.load_state_dict(torch.load(HERE / "2c93f1d" / "scaler.pt"))
    assert scaler.get_scale() == 8


class TestEngineFiles(FSDPTest):
    def trained(self, release, steps):
        model = engine_states.plain_model(with_scalar=release != "c57b9a5")
        optimizer = engine_states.optimizer_for(model)
        for _ in range(steps):
            engine_states.train(model, optimizer)
        return model

    @grid(release=tuple(RELEASES))
    def test_training_resumes_from_the_checkpoint(self, release):
        model = engine_states.sharded(self.trained(release, 0))
        optimizer = engine_states.optimizer_for(model)
        fsdp.load_checkpoint(HERE / release / "checkpoint", model, optimizer)
        engine_states.train(model, optimizer)
        assert_close(fsdp.full_state_dict(model), self.trained(release, 2).state_dict())

    @grid(release=tuple(RELEASES))
    def test_the_local_state_loads(self, release):
        model = engine_states.sharded(self.trained(release, 0))
        fsdp.load_local_state_dict(model, torch.load(HERE / release / f"local-state-{self.rank}.pt"))
        expected = self.trained(release, 1)
        assert_close(fsdp.full_state_dict(model), expected.state_dict())
        if hasattr(expected, "gain"):  # Each rank has its own copy, and the file of the second has none.
            assert_close(model.gain.to_local().cpu(), expected.gain)
