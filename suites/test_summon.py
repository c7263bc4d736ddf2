"""`summon_full_params`, through the implementation's own API."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance import FSDPTest, Precision, Trial, Wrapper, conforms, grid
from fsdp_conformance.models import MLP, Block


def copies(module: nn.Module) -> dict[str, Tensor]:
    return {name: parameter.detach().to("cpu", copy=True) for name, parameter in module.named_parameters()}


class TestSummon(FSDPTest):
    world_size = 3

    def wrapped(self, *, orig: bool = False, dtype: torch.dtype | None = None, **options: Any) -> Trial:
        def wrap(model: nn.Module) -> nn.Module:
            return self.api.FullyShardedDataParallel(
                model,
                auto_wrap_policy=self.api.ModuleWrapPolicy({Block}),
                device_id=self.device,
                use_orig_params=orig,
                mixed_precision=self.api.MixedPrecision(param_dtype=dtype),
                **options,
            )

        return self.start_wrapped(MLP, wrap, precision=Precision(dtype))

    @contextmanager
    def summon(self, trial: Trial, **options: Any) -> Iterator[nn.Module]:
        with self.api.FullyShardedDataParallel.summon_full_params(trial.sharded.module, **options):
            yield trial.sharded.module

    def check_sharded(self, trial: Trial) -> None:
        held = sum(parameter.nbytes for parameter in trial.sharded.module.parameters())
        self.assertLess(held / trial.model_bytes, 0.5, "the share of the model in this rank's parameters")

    @grid(orig=(False, True), world_size=(1, 3))
    @conforms("summon.parameters")
    def test_whole_parameters(self, orig: bool) -> None:
        trial = self.wrapped(orig=orig)
        with self.summon(trial) as module:
            self.compare.identical("summoned", copies(module), trial.origin)
        trial.train(2)
        with self.summon(trial) as module:
            trial.check_weights(copies(module))

    @conforms("summon.parameters")
    def test_full_precision_between_two_forwards(self) -> None:
        trial = self.wrapped(dtype=torch.bfloat16, sharding_strategy=self.api.ShardingStrategy.SHARD_GRAD_OP)
        trial.train(1)
        state = trial.state()
        trial.evaluate()
        with self.summon(trial) as module:
            self.compare.identical("summoned", copies(module), state)
        trial.train(1)

    @grid(orig=(False, True))
    @conforms("summon.parameters")
    def test_frozen_parameters_stay_frozen(self, orig: bool) -> None:
        """Scripts count, log and save the trainable parameters in here."""
        trial = self.start(MLP, through=Wrapper({"use_orig_params": orig}), frozen=("blocks.1",))
        trial.train(1)
        with self.summon(trial) as module:
            frozen = {name for name, parameter in module.named_parameters() if not parameter.requires_grad}
        self.assertEqual(frozen, {name for name in trial.origin if name.startswith("blocks.1.")})

    @conforms("summon.parameters")
    def test_rank0_only(self) -> None:
        trial = self.wrapped()
        with self.summon(trial, rank0_only=True, writeback=False) as module:
            if self.rank == 0:
                self.compare.identical("summoned", copies(module), trial.origin)
            else:
                self.check_sharded(trial)
        trial.train(1)

    @conforms("summon.parameters")
    def test_not_recursing(self) -> None:
        trial = self.wrapped()
        with self.summon(trial, recurse=False) as module:
            found = copies(module)
        own = {name: tensor for name, tensor in trial.origin.items() if not name.startswith("blocks")}
        self.compare.identical("summoned", {name: found.pop(name) for name in own if name in found}, own)
        self.assertLess(
            sum(tensor.nbytes for tensor in found.values()) / trial.model_bytes, 0.5, "nested units' share"
        )

    @grid(microbatches=(1, 2))
    @conforms("summon.gradients")
    def test_whole_gradients(self, microbatches: int) -> None:
        trial = self.wrapped(orig=True)
        trial.accumulate_all([True] * microbatches)
        with self.summon(trial, with_grads=True, writeback=False) as module:
            trial.check_gradients(
                {name: p.grad.cpu() for name, p in module.named_parameters() if p.grad is not None}
            )
        trial.step()
        trial.check_weights()

    @grid(strategy=("FULL_SHARD", "SHARD_GRAD_OP"), dtype=(torch.float32, torch.bfloat16))
    @conforms("summon.parameters")
    def test_between_two_forwards(self, strategy: str, dtype: torch.dtype) -> None:
        low = None if dtype == torch.float32 else dtype
        trial = self.wrapped(orig=True, dtype=low, sharding_strategy=self.api.ShardingStrategy[strategy])
        trial.evaluate(grad=True)
        with self.summon(trial) as module:
            self.compare.identical("summoned", copies(module), trial.origin)
        trial.evaluate()

    @grid(dtype=(torch.bfloat16, torch.float64))
    @conforms("summon.gradients")
    def test_gradients_of_a_model_in_another_dtype(self, dtype: torch.dtype) -> None:
        layer = nn.Linear(5, 2, device=self.device, dtype=dtype)
        model = self.api.FullyShardedDataParallel(layer, device_id=self.device, use_orig_params=True)
        model(torch.ones(3, 5, device=self.device, dtype=dtype)).sum().backward()
        with self.api.FullyShardedDataParallel.summon_full_params(model, with_grads=True):
            found = {name: parameter.grad for name, parameter in model.named_parameters()}
            due = {name: torch.full_like(parameter, 3) for name, parameter in model.named_parameters()}
            self.assertEqual(found, due)

    @grid(writeback=(True, False), orig=(False, True))
    @conforms("summon.writeback")
    def test_writeback(self, writeback: bool, orig: bool) -> None:
        trial = self.wrapped(orig=orig)
        with self.summon(trial, writeback=writeback) as module, torch.no_grad():
            for parameter in module.parameters():
                parameter.mul_(0.5)
        found = trial.state()
        self.compare.identical(
            "weight", found, {name: t * 0.5 if writeback else t for name, t in trial.origin.items()}
        )
        trial.restart_from(found)
        trial.train(1)

    @conforms("summon.writeback")
    def test_gradients_are_written_back(self) -> None:
        trial = self.wrapped(orig=True)
        trial.accumulate()
        with self.summon(trial, with_grads=True) as module:
            for parameter in (*module.parameters(), *(p for o in trial.oracles for p in o.masters.values())):
                parameter.grad.mul_(0.5)  # type: ignore[union-attr]
        trial.step()
        trial.check_weights()

    @grid(exception=(False, True), orig=(False, True))
    @conforms("summon.resharded")
    def test_sharded_again(self, exception: bool, orig: bool) -> None:
        trial = self.wrapped(orig=orig)
        trial.train(1)
        meter = self.memory_meter()
        with suppress(ZeroDivisionError), self.summon(trial):
            if exception:
                raise ZeroDivisionError
        self.check_sharded(trial)
        meter.check("held after summoning", meter.held(), trial.model_bytes / 16)
        trial.train(2)

    @conforms("summon.misuse")
    def test_rank0_only_cannot_write_back(self) -> None:
        trial = self.wrapped()
        with self.assertRaises(NotImplementedError), self.summon(trial, rank0_only=True, writeback=True):
            pass
