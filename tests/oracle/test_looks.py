"""What a wrong tensor is said to look like."""

import pytest
import torch

from fsdp_conformance.oracle.looks import look_of

RIGHT, NOISE = torch.randn(2, 7, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def changed(index, value):
    tensor = RIGHT.clone()
    tensor[index] = value
    return tensor


@pytest.mark.parametrize(
    ("got", "look"),
    [
        (RIGHT * 3, "too large by a factor of the world size"),
        (RIGHT / 3, "too small by a factor of the world size"),
        (RIGHT * 0.9, "0.9 times the right value"),
        (RIGHT * 1.0002, "1.0002 times the right value"),
        (RIGHT * 0, "all zeros"),
        (RIGHT.flip(0), "the right values in another order"),
        (changed(slice(3, 6), 0), "zero only in one rank's shard"),
        (changed((-1, -1), torch.nan), "NaN or infinite only at its end, where shards are padded"),
        (RIGHT.bfloat16().double(), "about as far off as rounding to bfloat16 would make it"),
        (RIGHT + NOISE, "the suspect"),
        (RIGHT + NOISE / 2, ""),
    ],
)
def test_look(got, look):
    assert look_of(got, RIGHT, 1e-6, 3, [("the suspect", RIGHT + NOISE)]) == look
