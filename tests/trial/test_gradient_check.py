"""`Trial.check_gradients` compares in every set-up, or says that it cannot."""

from unittest import mock

import pytest
import torch

from fsdp_conformance import Feature, FSDPTest, Mismatch, NotRun, Precision, grid
from fsdp_conformance.models import MLP, TensorParallel
from fsdp_conformance.spec.errors import Unsupported

SETUPS = {
    "offload": (MLP, {"offload": True}),
    "hsdp": (MLP, {"replicas": 2}),
    "tensor_parallel": (TensorParallel, {"tensor_parallel": 2}),
    "loss_scaling": (MLP, {"precision": Precision(torch.float16), "loss_scale": 64.0}),
}


class TestGradientCheck(FSDPTest):
    @grid(setup=tuple(SETUPS))
    def test_it_tells_right_gradients_from_wrong_ones(self, setup):
        trial = self.start(SETUPS[setup][0], **SETUPS[setup][1])
        trial.accumulate()
        trial.check_gradients()
        for parameter in trial.model.parameters():
            parameter.grad.mul_(2)
        with pytest.raises(Mismatch, match="gradient"):
            trial.check_gradients()

    def test_it_needs_the_feature(self):
        trial = self.start(MLP)
        fewer = self.adapter.features - {Feature.FULL_GRADS}
        with mock.patch.object(self.adapter, "features", fewer), pytest.raises(Unsupported):
            trial.check_gradients()

    def test_it_cannot_read_past_the_adapter(self):
        with pytest.raises(NotRun, match="Pass them in"):
            self.start_wrapped(MLP, self.api.fully_shard).check_gradients()
