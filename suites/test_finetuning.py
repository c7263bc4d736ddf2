"""Low-rank adapters through PEFT, frozen bases of other dtypes, and a running average of a model."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance import (
    ADAMW,
    Checkpoint,
    Feature,
    Format,
    FSDPTest,
    Model,
    Precision,
    Workload,
    conforms,
    floats,
    grid,
    needs_extra,
    needs_features,
    recipe,
)
from fsdp_conformance.models import MLP, TiedLM

BF16 = torch.bfloat16
#: Its updates are far below what bfloat16 could add to a weight.
SMALL_STEPS = recipe(torch.optim.SGD, lr=2.0**-12)
needs_peft = needs_extra("finetuning", "peft.tuners.lora")


def with_lora(base_dtype: torch.dtype = torch.float32, apart: bool = True) -> Workload:
    """`apart`: each adapter's layers are units, as PEFT advises. Otherwise they share the base's."""
    from peft import LoraConfig, get_peft_model

    base = TiedLM(tied=False).to(base_dtype)
    model = get_peft_model(base, LoraConfig(r=3, target_modules=["up", "down"], init_lora_weights=False))  # type: ignore[arg-type]
    leaves = [n for n, m in model.named_modules() if "lora_" in n and isinstance(m, nn.Linear)]
    for name in leaves:  # PEFT's first values are the base's, rounded
        model.get_submodule(name).reset_parameters()  # type: ignore[operator]
    blocks = [f"base_model.model.blocks.{index}" for index in range(2)]
    return Workload(model, base.inputs, [*leaves, *blocks] if apart else blocks)


class QuantizedLayer(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.codes = nn.Parameter(torch.randint(128, (7, 7)).to(dtype), requires_grad=False)
        self.adapter = nn.Sequential(nn.Linear(7, 2, bias=False), nn.Linear(2, 7, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return (x @ (self.codes.to(x.dtype) - 64) / 128 + self.adapter(x)).tanh()


class Quantized(Model):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.layers = nn.ModuleList(QuantizedLayer(dtype) for _ in range(2))
        self.inputs = floats(6, 7)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers[1](self.layers[0](x))


def held_by(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class TestFinetuning(FSDPTest):
    @grid([{"low": False, "world_size": 3}, {"low": True}])
    @conforms("finetuning.lora")
    @needs_peft
    def test_lora(self, low: bool) -> None:
        self.start(with_lora, precision=Precision(BF16 if low else None)).train(3)

    @conforms("finetuning.lora")
    @needs_peft
    def test_float32_adapters_over_a_bfloat16_base(self) -> None:
        self.start(partial(with_lora, BF16), optimizer=SMALL_STEPS).train(3)

    @conforms("finetuning.lora")
    @needs_peft
    def test_resume(self) -> None:
        """Onto the same base, which a checkpoint may leave out."""
        first, second = (self.start(with_lora, optimizer=ADAMW) for _ in range(2))
        first.train(1)
        Checkpoint.of(first, Format.SHARDED).restore(second)
        second.train(1)

    @grid(base=(torch.float32, BF16))
    @conforms("finetuning.mixed-units")
    @needs_peft
    def test_adapters_in_the_units_of_the_base(self, base: torch.dtype, trigger: bool) -> None:
        self.start(partial(with_lora, base, apart=not trigger), optimizer=SMALL_STEPS).train(2)

    @grid(codes=(torch.int8, torch.uint8))
    @conforms("finetuning.mixed-units")
    def test_quantized_base(self, codes: torch.dtype, trigger: bool) -> None:
        model = partial(Quantized, codes if trigger else torch.float32)
        self.start(model, units=["layers.0.adapter", "layers.1.adapter", "layers.0", "layers.1"]).train(2)

    @grid(first=("reference", "policy"), reshard=(True, False))
    @conforms("finetuning.adapters-off")
    @needs_peft
    def test_reference_pass(self, first: str, reshard: bool) -> None:
        """PEFT freezes the adapters that it switches off, and unfreezes them afterwards."""
        trial = self.start(with_lora, reshard_after_forward=reshard)
        trial.train(first == "policy")
        for _ in range(2):
            with ExitStack() as switched_off:
                for model in (trial.model, *(oracle.model for oracle in trial.oracles)):
                    switched_off.enter_context(model.disable_adapter())  # type: ignore[operator]
                trial.evaluate()
            trial.train(1)

    @conforms("finetuning.merging")
    @needs_features(Feature.WHOLE_SHAPES)
    @needs_peft
    def test_merging_in_place(self) -> None:
        trial = self.start(with_lora)
        trial.train(2)
        trial.model.merge_adapter()
        trial.evaluate()

    @conforms("finetuning.merging")
    @needs_peft
    def test_merging_a_copy(self) -> None:
        trial = self.start(with_lora)
        trial.train(2)
        merged = []
        for state in (trial.state(), *(oracle.state(0) for oracle in trial.oracles)):
            model: Any = with_lora().model.double()
            model.load_state_dict(state)
            merged.append(model.merge_and_unload().state_dict())
        self.compare.close("merged weight", merged[0], merged[1], merged[2], torch.float32)

    @grid(reshard=(True, False), low=(False, True))
    @conforms("finetuning.average")
    def test_running_average(self, reshard: bool, low: bool) -> None:
        """The average is a second sharded model, which is evaluated and never trained."""
        setup = {"reshard_after_forward": reshard, "precision": Precision(BF16 if low else None)}
        trial, average = self.start(MLP, **setup), self.start(MLP, variant=1, **setup)
        for _ in range(2):
            trial.train(1)
            state = trial.state()
            mixed = {name: value.lerp(state[name], 0.5) for name, value in average.state().items()}
            with average.loading(mixed), torch.no_grad():
                pairs = zip(held_by(average.sharded.optimizer), held_by(trial.sharded.optimizer), strict=True)
                for own, current in pairs:
                    own.lerp_(current, 0.5)
            average.evaluate()
