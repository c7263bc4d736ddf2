"""Mixed precision: dtypes are observed where they apply, and the arithmetic is exact where it can be."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance import (
    UNIT_SGD,
    Collective,
    FSDPTest,
    FullyShard,
    Model,
    ModelFactory,
    PerRank,
    Precision,
    Units,
    conforms,
    grid,
    needs_extra,
)
from fsdp_conformance.models import MLP, Block, Spiked, Stack, Summed, Transformer

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class DtypeLog(dict[str, set[torch.dtype]]):
    """The dtypes in which each linear layer has computed."""

    def watch(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear):
                seen = self.setdefault(name, set())
                module.register_forward_hook(lambda _, __, output, seen=seen: seen.add(output.dtype))


def wire_dtypes(trace: list[Collective], kinds: str = "") -> set[torch.dtype]:
    """Of the collectives that are large enough to carry model data."""
    return {
        getattr(torch, c.dtype) for c in trace if kinds in c.kind and "float" in c.dtype and c.nbytes > 64
    }


class Centred(nn.Module):
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(11, 11)
        self.register_buffer("total", torch.full((11,), 512.0))
        self.register_buffer("count", torch.tensor(513))
        self.seen: set[torch.dtype] = set()

    def forward(self, x: Tensor) -> Tensor:
        self.seen.add(self.total.dtype)
        self.total += 1
        return self.linear(x)


def counting_mlp() -> MLP:
    model = MLP(depth=1)
    model.blocks.append(Centred())
    return model


class ManyInputs(Model):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList([Block()])
        self.table = nn.Embedding(1000, 11)
        self.inputs = lambda generator: (
            torch.randn(4, 11, generator=generator),
            torch.tensor([257, 515, 771, 999]),
        )
        self.seen: list[torch.dtype] = []

    def forward(self, x: Tensor, ids: Tensor, *, shift: Tensor, nested: dict[str, list[Tensor]]) -> Tensor:
        self.seen = [x.dtype, ids.dtype, shift.dtype, nested["scales"][0].dtype]
        return self.blocks[0]((x + self.table(ids)).to(self.table.weight.dtype))


class TestPrecision(FSDPTest):
    @grid(
        [{"model": m, "world_size": n} for m, n in ((MLP, 1), (MLP, 3), (MLP, 4), (Transformer, 2))],
        dtype=(BF16, FP16),
    )
    @conforms("precision.parity")
    def test_parity(self, model: ModelFactory, dtype: torch.dtype) -> None:
        self.start(model, precision=Precision(dtype)).train(3)

    @grid(
        [{"param": BF16, "reduce": FP32}, {"param": FP16, "reduce": FP32}, {"param": FP32, "reduce": BF16}],
        world_size=(3,),
    )
    @conforms("precision.parity")
    def test_parity_with_another_reduce_dtype(self, param: torch.dtype, reduce: torch.dtype) -> None:
        self.start(MLP, precision=Precision(param, reduce)).train(2, syncs=(True, True))

    @conforms("precision.parity")
    def test_parity_without_resharding(self) -> None:
        trial = self.start(MLP, precision=Precision(BF16), reshard_after_forward=False)
        trial.train(3)
        trial.evaluate()
        trial.check_weights()
        trial.evaluate()

    @grid(dtype=(BF16, FP16), world_size=(2, 4))
    @conforms("precision.parity")
    def test_mean_is_exact(self, dtype: torch.dtype) -> None:
        """With small integers, even a fault far below the dtype's rounding shows."""
        drive = self.drive(Summed, precision=Precision(dtype), optimizer=UNIT_SGD)
        drive.train(3, weight=PerRank(lambda rank: 4.0 * (rank + 1)))
        drive.check_all_weights_equal(-3 * 2 * (self.world_size + 1))

    @grid(dtype=(BF16, FP16), units=(Units.NESTED, Units.EVERY_MODULE))
    @conforms("precision.param-dtype")
    def test_every_unit_computes_in_the_dtype(self, dtype: torch.dtype, units: Units) -> None:
        log = DtypeLog()
        drive = self.drive(MLP, units=units, precision=Precision(dtype), prepare=log.watch)
        drive.train(2)
        drive.evaluate()
        self.assertEqual(dict(log), {name: {dtype} for name in log})

    @grid(dtype=(BF16, FP16), world_size=(1, 2))
    @conforms("precision.master-weights")
    def test_tiny_updates_survive(self, dtype: torch.dtype) -> None:
        drive = self.drive(lambda: Summed(1.0), precision=Precision(dtype), optimizer=UNIT_SGD)
        for step in (1, 2):
            drive.train(2, weight=2.0**-13)
            drive.check_all_weights_equal(1 - step * 2.0**-12)

    @grid([{"size": "large"}, {"size": "small"}], world_size=(4,))
    @conforms("precision.reduction-range")
    def test_float16_range(self, size: str) -> None:
        gradient = {"large": 24576.0, "small": 2.0**-14}[size]
        drive = self.drive(Summed, precision=Precision(FP16), optimizer=UNIT_SGD)
        drive.train(1, weight=gradient)
        drive.check_all_weights_equal(-gradient)

    @grid(syncs=("synced", "after_no_sync"), world_size=(4,))
    @conforms("precision.reduce-dtype")
    def test_sum_over_ranks_is_exact(self, syncs: str) -> None:
        drive = self.drive(Summed, precision=Precision(BF16, FP32), optimizer=UNIT_SGD)
        if syncs == "after_no_sync":
            drive.accumulate(last=False, sync=False, weight=0.0)
        drive.train(1, weight=PerRank(lambda rank: 1.0 if rank else 512.0))
        drive.check_all_weights_equal(-515 / 4)

    @grid([{"param": BF16, "reduce": BF16}, {"param": BF16, "reduce": FP32}, {"param": FP16, "reduce": FP16}])
    @conforms("precision.wire-dtype")
    def test_wire_dtypes(self, param: torch.dtype, reduce: torch.dtype) -> None:
        drive = self.drive(MLP, precision=Precision(param, reduce))
        with self.collectives() as trace:
            drive.train(2)
        with self.collectives(may_be_empty=True) as forward:
            output = drive.forward()
        with self.collectives(may_be_empty=True) as backward:
            drive.backward(output)
            drive.step()
        parameters = wire_dtypes(trace, "all_gather") | wire_dtypes(forward)
        self.assertLessEqual(parameters, {param}, "the dtypes in which parameters travel")
        # Where no collective adds, the gradients are in whatever else the backward sends.
        gradients = wire_dtypes(trace, "reduce") or wire_dtypes(backward) - ({param} - {reduce})
        self.assertEqual(gradients, {reduce}, "the dtypes in which gradients travel")

    @grid(buffer=(None, FP32, BF16))
    @conforms("precision.buffer-dtype")
    def test_buffer_dtype(self, buffer: torch.dtype | None) -> None:
        drive = self.drive(counting_mlp, precision=Precision(BF16, buffer=buffer))
        drive.train(2)
        self.assertEqual(drive.model.blocks[1].seen, {buffer or FP32})
        # In bfloat16, 512 + 1 is 512.
        self.assertEqual(set(drive.state()["blocks.1.total"].tolist()), {512 if buffer is BF16 else 514})
        self.assertEqual(drive.state()["blocks.1.count"].item(), 513, "an integer buffer")

    @conforms("precision.buffer-dtype")
    def test_buffer_dtype_under_a_root_without_parameters(self) -> None:
        units = ("stem", "blocks.0", "blocks.1", "head")
        drive = self.drive(counting_mlp, units=units, precision=Precision(BF16, buffer=BF16))
        drive.train(2)
        self.assertEqual(drive.model.blocks[1].seen, {BF16})

    @grid([{"param": BF16, "output": FP32}, {"param": FP32, "output": BF16}])
    @conforms("precision.output-dtype")
    def test_output_dtype(self, param: torch.dtype, output: torch.dtype) -> None:
        trial = self.start(MLP, precision=Precision(param, output=output))
        trial.train(2)
        self.assertEqual([trial.forward().output.dtype, trial.evaluate().output.dtype], [output, output])

    @grid(dtype=(BF16, FP16))
    @conforms("precision.inputs")
    def test_inputs_are_cast(self, dtype: torch.dtype) -> None:
        drive = self.drive(ManyInputs, precision=Precision(dtype), raw_inputs=True)
        extra = torch.ones(11, device=self.device)
        drive.train(1, shift=extra, nested={"scales": [extra]})
        self.assertEqual(drive.model.seen, [dtype, torch.int64, dtype, dtype])

    @conforms("precision.inputs")
    def test_gradients_pass_through_the_cast(self) -> None:
        trial = self.start(MLP, precision=Precision(BF16), raw_inputs=True)
        forward = trial.forward(input_grad=True)
        trial.backward(forward)
        trial.check_input_gradients(forward)

    @grid([{"outer": BF16, "inner": FP32}, {"outer": FP32, "inner": BF16}])
    @conforms("precision.per-unit")
    def test_unit_with_its_own_policy(self, outer: torch.dtype, inner: torch.dtype) -> None:
        policies = {"blocks.0": outer, "blocks.1": inner, "blocks.2": outer}
        setup: dict[str, Any] = {
            "precision": Precision(outer),
            "unit_precision": {name: Precision(dtype) for name, dtype in policies.items()},
        }
        self.start(MLP, **setup).train(2)
        log = DtypeLog()
        self.drive(MLP, prepare=log.watch, **setup).train(1)
        self.assertEqual(dict(log), {name: {inner if "blocks.1" in name else outer} for name in log})

    @grid(element=(0, 4), world_size=(1, 3))
    @conforms("precision.loss-scaling")
    def test_overflow_on_one_rank(self, element: int) -> None:
        trial = self.start(Spiked, precision=Precision(FP16), loss_scale=256.0)
        trial.train(1)
        trial.rebase()
        last = self.world_size - 1
        trial.train(1, spike=PerRank(lambda rank: math.inf if rank == last else 0.0), element=element)
        self.assertEqual(self.exchange(trial.sharded.loss_scale()), [128.0] * self.world_size)
        trial.train(2)


class TestFloat8(FSDPTest):
    def train_in_float8(self, gathers_float8: bool, precomputes: bool) -> tuple[dict[str, torch.Tensor], int]:
        """The weights after two steps, and the bytes that a forward gathers."""
        from torchao import float8

        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=gathers_float8, emulate=True)
        drive = self.drive(
            partial(Stack, (16, 32, 16), bias=False, rows=16),
            through=FullyShard(),
            prepare=partial(float8.convert_to_float8_training, config=config),
        )
        for _ in range(2):
            drive.train(1)
            if precomputes:
                float8.precompute_float8_dynamic_scale_for_fsdp(drive.model)
        with self.collectives() as seen:
            drive.evaluate()
        state = {
            name: getattr(tensor, "_tensor", tensor) for name, tensor in drive.sharded.full_state().items()
        }
        return state, sum(c.nbytes for c in seen if c.kind == "all_gather")

    @grid(precomputes=(False, True))
    @conforms("precision.float8-gather")
    @needs_extra("float8", "torchao.float8")
    def test_gather(self, precomputes: bool) -> None:
        wide, wide_bytes = self.train_in_float8(False, False)
        narrow, narrow_bytes = self.train_in_float8(True, precomputes)
        self.compare.identical("after gathers in float8, weight", narrow, wide)
        self.assertLessEqual(narrow_bytes, wide_bytes / 4)
