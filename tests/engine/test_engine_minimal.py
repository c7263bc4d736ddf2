"""The one-file engine is a real FSDP."""

import pytest
import torch.distributed as dist
from inner_runs import run_pytest

from fsdp_conformance import FSDPTest
from fsdp_conformance.cli import main
from fsdp_conformance.models import Stack
from reference_impl import minimal


@pytest.mark.slow
def test_it_is_conformant_in_core(tmp_path):
    run = run_pytest(tmp_path, "--fsdp-impl=minimal", "--fsdp-profile=core", "--fsdp-report=out")
    assert run.status == 0, run.output
    assert main(["gate", str(tmp_path / "out"), "--require-declared-refusals"]) == 0


class TestMinimal(FSDPTest):
    def test_no_whole_parameter_waits_for_backward(self):
        meter, model = self.memory_meter(), Stack((256,) * 5, rows=1).to(self.device)
        whole = sum(parameter.nbytes for parameter in model.parameters())
        for layer in model.layers:
            minimal.fully_shard(layer, dist.group.WORLD)
        output = model(model.inputs(None).to(self.device))
        meter.check("held after forward", meter.held(), 0.6 * whole)
        output.sum().backward()
