"""Models that are not float32 to begin with."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance import (
    ADAMW,
    Checkpoint,
    Clip,
    Format,
    FSDPTest,
    FullyShard,
    Precision,
    Trial,
    Wrapper,
    conforms,
    for_pytorchs_engines,
    grid,
)
from fsdp_conformance.models import MLP

APIS = {"fsdp2": FullyShard(), "fsdp1": Wrapper()}
#: For a model in bfloat16.
POLICIES = {"wider": Precision(torch.float32), "wider_sums": Precision(torch.bfloat16, torch.float32)}


class Cast(MLP):
    """It takes float32 inputs whatever its own dtype, as a language model takes integers."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(depth=2)
        self.to(dtype)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x.to(self.stem.weight.dtype))


class TestOwnDtypes(FSDPTest):
    def start_in(self, dtype: torch.dtype, api: str, **setup: Any) -> Trial:
        return self.start(partial(Cast, dtype), through=APIS[api], precision=Precision(), **setup)

    @grid(api=APIS, dtype=(torch.bfloat16, torch.float16, torch.float64))
    @conforms("own_dtypes.train")
    def test_accumulates_and_resumes(self, api: str, dtype: torch.dtype) -> None:
        source, trial = (self.start_in(dtype, api, variant=variant) for variant in range(2))
        source.train(1, syncs=(False, True))
        Checkpoint.of(source, Format.SHARDED).restore(trial)
        trial.train(1)

    @grid(api=APIS, policy=POLICIES)
    @conforms("own_dtypes.train")
    def test_under_a_policy(self, api: str, policy: str) -> None:
        trial = self.start(partial(Cast, torch.bfloat16), through=APIS[api], precision=POLICIES[policy])
        trial.train(2, syncs=(False, True))

    @grid(dtype=(torch.bfloat16, torch.float64))
    @conforms("own_dtypes.train")
    def test_cast_before_the_first_step(self, dtype: torch.dtype) -> None:
        """Adam's operators go by the dtype that a DTensor declares, and not by that of its shard."""
        self.start(MLP, through=FullyShard(), cast=dtype, optimizer=ADAMW).train(2)

    @grid(policy=POLICIES)
    @conforms("own_dtypes.train")
    def test_cast_before_the_first_step_under_a_policy(self, policy: str) -> None:
        """The policy is given while the model is still in float32."""
        setup = {"cast": torch.bfloat16, "precision": POLICIES[policy]}
        self.start(partial(Cast, torch.float32), through=FullyShard(), **setup).train(2, syncs=(False, True))

    @conforms("own_dtypes.norm")
    def test_large_norm_by_fsdp1(self) -> None:
        self.start_in(torch.float16, "fsdp1", clip=Clip(1.0)).train(1, weight=512.0)

    @conforms("own_dtypes.norm")
    @for_pytorchs_engines()
    def test_large_norm_of_dtensors(self) -> None:
        self.start_in(torch.float16, "fsdp2", clip=Clip(1.0)).train(1, weight=512.0)

    @grid(api=APIS)
    @conforms("own_dtypes.late-cast")
    def test_cast_after_a_step(self, api: str, trigger: bool) -> None:
        dtype = torch.float64 if trigger else torch.float32
        drive = self.drive(partial(Cast, torch.float32), through=APIS[api])
        drive.train(1)
        plain = Cast(dtype)
        plain.load_state_dict(drive.state())
        drive.sharded.module.to(dtype)
        drive.backward(forward := drive.forward())
        expected = plain(forward.batch.args[0].cpu())
        torch.testing.assert_close((forward.output.cpu(), drive.state()), (expected, plain.state_dict()))
