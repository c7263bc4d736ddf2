"""The dtypes of single parameters under `fully_shard`, and of their gradients."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from fsdp_conformance import (
    Change,
    FSDPTest,
    FullyShard,
    conforms,
    for_pytorchs_engines,
    grid,
    needs_api,
    torch_has,
)
from fsdp_conformance.models import Stack

BF16, FP32 = torch.bfloat16, torch.float32
#: bfloat16 rounds it to 1.
FINE = 1 + 2.0**-12
OVERRIDE = "MixedPrecisionPolicy.param_dtype_override_fn"


class Pair(nn.Module):
    """Each gradient is exactly the matching argument. Notes what it computes with."""

    def __init__(self) -> None:
        super().__init__()
        self.weight: Any = nn.Parameter(torch.full((5, 3), FINE))
        self.gain: Any = nn.Parameter(torch.full((7,), FINE))

    def forward(self, x: Tensor, scale: float) -> Tensor:
        self.shown = {"x": x, "weight": self.weight.detach().clone(), "gain": self.gain.detach().clone()}
        return (self.weight * x).float().sum() + (self.gain * scale).float().sum()


class TestDtypes(FSDPTest):
    def shard(self, model: nn.Module, **keywords: Any) -> Any:
        mesh = init_device_mesh(self.device.type, (self.world_size,))
        return self.api.fully_shard(model, mesh=mesh, **keywords)

    def accumulate(self, model: Any, values: list[tuple[float, float]], sync: bool) -> dict[str, Tensor]:
        for index, (x, scale) in enumerate(values):
            model.set_requires_gradient_sync(sync or index == len(values) - 1)
            model(torch.tensor(x, device=self.device), scale).backward()
        return {name: p.grad.to(self.device).full_tensor() for name, p in model.named_parameters()}

    @conforms("dtypes.default-reduction")
    def test_default_of_the_reduction(self) -> None:
        drive = self.drive(Stack, through=FullyShard({"mp_policy": self.api.MixedPrecisionPolicy(BF16)}))
        with self.collectives() as seen:
            drive.train(1, syncs=(False, True))
        due = "float32" if torch_has(Change.OWN_REDUCE_DTYPE) else "bfloat16"
        self.assertEqual({c.dtype for c in seen if c.scatters_sums}, {due})

    @grid([{"world_size": 1}, {"offload": True}, {"reshard": 2, "world_size": 4}], sync=(False, True))
    @conforms("dtypes.override")
    @needs_api(OVERRIDE)
    def test_one_parameter_keeps_its_dtype(
        self, sync: bool, offload: bool = False, reshard: int = True
    ) -> None:
        model = Pair()
        self.shard(
            model,
            mp_policy=self.api.MixedPrecisionPolicy(
                BF16, param_dtype_override_fn=lambda p: {1: p.dtype, 2: None}[p.dim()]
            ),
            offload_policy=self.api.CPUOffloadPolicy(False) if offload else self.api.OffloadPolicy(),
            reshard_after_forward=reshard,
        )
        gradients = self.accumulate(model, [(256.0, 257.0 * (self.rank + 1)), (1.0, 2.0)], sync)
        due = {"x": torch.tensor(1.0).to(BF16), "weight": torch.ones(5, 3, dtype=BF16)}
        self.compare.identical("in forward,", model.shown, due | {"gain": torch.full((7,), FINE)})
        mean = 257 * (self.world_size + 1) / 2 + 2
        due = {"weight": torch.full((5, 3), 257.0), "gain": torch.full((7,), mean)}
        self.compare.identical("gradient of", gradients, due)

    @grid(answer=(torch.float16, "float32"))
    @conforms("dtypes.override")
    @needs_api(OVERRIDE)
    def test_third_dtype(self, answer: object) -> None:
        policy = self.api.MixedPrecisionPolicy(BF16, param_dtype_override_fn=lambda _: answer)
        self.assertRaises(ValueError, self.shard, Pair(), mp_policy=policy)

    @grid(then=("nothing", "cast", "assign"), sync=(False, True))
    @conforms("dtypes.gradients")
    @needs_api(Change.GRAD_DTYPE)
    def test_gradient_dtypes_in_one_unit(self, then: str, sync: bool) -> None:
        """The sum of the weight's two microbatches, 257, does not fit bfloat16."""
        model = Pair().to(self.device, FP32 if then == "cast" else BF16)
        model.weight.grad_dtype = FP32
        self.shard(model)
        if then == "cast":
            model.to(BF16)
        elif then == "assign":
            model.load_state_dict({name: t.clone() for name, t in model.state_dict().items()}, assign=True)
        gradients = self.accumulate(model, [(256.0, 1.0), (1.0, 2.0)], sync)
        due = {"weight": torch.full((5, 3), 257.0), "gain": torch.full((7,), 3.0, dtype=BF16)}
        self.compare.identical("gradient of", gradients, due)

    @conforms("dtypes.gradients")
    @needs_api(Change.GRAD_DTYPE)
    def test_cast_keeps_a_gradient_of_its_own_dtype(self) -> None:
        model = Pair().to(self.device)
        model.weight.grad_dtype = FP32
        self.shard(model)
        self.accumulate(model, [(FINE, 1.0)], sync=True)
        model.to(BF16)
        self.compare.identical(
            "gradient of", {"weight": model.weight.grad.full_tensor()}, {"weight": torch.full((5, 3), FINE)}
        )

    @grid([{}, {"reshard": 2, "world_size": 4}], when=("before_sharding", "on_a_new_parameter"))
    @conforms("dtypes.gradients")
    @needs_api(Change.GRAD_DTYPE)
    @for_pytorchs_engines()
    def test_gradient_dtype_shows_at_every_point(self, when: str, reshard: int = True) -> None:
        """Optimizers read it to make their state, and DTensor plans by the gradient's record."""
        model = nn.Linear(4, 4, bias=False, device=self.device, dtype=BF16)
        if when == "before_sharding":
            model.weight.grad_dtype = FP32
        self.shard(model, reshard_after_forward=reshard)
        if when == "on_a_new_parameter":
            model.weight = nn.Parameter(model.weight.detach().clone())
            model.weight.grad_dtype = FP32
        found = [model.weight.grad_dtype]
        output = model(torch.ones(4, device=self.device, dtype=BF16))
        found.append(model.weight.grad_dtype)
        output.sum().backward()
        gradient: Any = model.weight.grad
        found += [model.weight.grad_dtype, gradient.dtype, gradient._spec.tensor_meta.dtype]
        self.assertEqual(found, [FP32] * 5)
