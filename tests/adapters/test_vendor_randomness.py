"""A user's model loses its randomness, and nothing else."""

import pytest
import torch
from torch import nn

from fsdp_conformance import Workload, floats, without_randomness
from fsdp_conformance.spec.errors import SetupError


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        return nn.functional.dropout(self.norm(x), 0.5, self.training)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def steady(build):
    return without_randomness(lambda: Workload(build(), floats(2, 3, 4)))().model


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout()),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5),
        lambda: Recurrent(4, 4, num_layers=2, dropout=0.5),
        Functional,
    ],
    ids=["module", "attention", "recurrent", "functional"],
)
def test_two_forwards_agree(build):
    model, x = steady(build), torch.randn(2, 3, 4)
    assert torch.equal(model.train()(x), model.train()(x))


def test_a_batch_norm_inside_still_trains_and_starts_fresh():
    model = steady(Functional)
    model(torch.randn(2, 3, 4))
    assert model.norm.num_batches_tracked == 1


def test_randomness_that_cannot_be_turned_off_is_named():
    with pytest.raises(SetupError, match="even in evaluation mode, in 1,"):
        steady(lambda: nn.Sequential(nn.Linear(4, 4), Noisy()))
