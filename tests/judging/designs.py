"""Engines whose design is unusual, and one that shards nothing."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_conformance import Adapter, FSDP2Adapter, Limit, Sharded, all_gather_single


class _TwoBuffers:
    def __init__(self):
        self.buffers = []

    def allocate(self, size, *, dtype, device):
        buffer = (
            self.buffers.pop(0) if len(self.buffers) == 2 else torch.empty(size, dtype=dtype, device=device)
        )
        self.buffers.append(buffer)
        return buffer[:]

    def __call__(self, output_tensor, input_tensor, group, async_op=False):
        return all_gather_single(output_tensor, input_tensor, group, async_op)


class ReusesBuffers(FSDP2Adapter):
    def shard(self, model, plan, make_optimizer):
        sharded, buffers = super().shard(model, plan, make_optimizer), _TwoBuffers()
        for unit in (*plan.units, model):
            unit.set_custom_all_gather(buffers)
        return sharded


class _Whole(Sharded):
    def full_state(self):
        return self.module.state_dict()


class ShardsNothing(Adapter):
    def shard(self, model, plan, make_optimizer):
        return _Whole(model, make_optimizer(model), plan)


class Limited(FSDP2Adapter):
    limits = frozenset(Limit)

    def shard(self, model, plan, make_optimizer):
        assert plan.precision.param.itemsize == 2
        assert not any(a is not b and a in b.modules() for a in plan.units for b in plan.units)
        return super().shard(model, plan, make_optimizer)


class _WithoutLerp(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "lerp" in str(func):
            raise NotImplementedError(f"{func} is not implemented for these shards")
        return func(*args, **kwargs or {})


class _WithFewOperators(_Whole):
    def step(self):
        with _WithoutLerp():
            return super().step()


class LacksAnOperator(Adapter):
    def shard(self, model, plan, make_optimizer):
        return _WithFewOperators(model, make_optimizer(model), plan)


class _OnlyBatchedAdditions(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("add", "add_", "_foreach_add"):
            raise NotImplementedError(f"{func} is not implemented for these shards")
        return func(*args, **kwargs or {})


class StepsInBatches(FSDP2Adapter):
    def shard(self, model, plan, make_optimizer):
        sharded = super().shard(model, plan, make_optimizer)
        step = sharded.step

        def batched_step():
            with _OnlyBatchedAdditions():
                return step()

        sharded.step = batched_step
        return sharded


class DeclaresBatchedSteps(StepsInBatches):
    limits = frozenset({Limit.FOREACH_STEPS_ONLY})


class _Guard:
    is_running = False

    def watch(self, module, args, output):
        output.register_hook(self.check)

    def check(self, gradient):
        if not self.is_running:
            raise RuntimeError("call backward on the engine")

    def backward(self, loss):
        self.is_running = True
        loss.backward()
        self.is_running = False


class OwnsEveryBackward(FSDP2Adapter):
    def shard(self, model, plan, make_optimizer):
        sharded, guard = super().shard(model, plan, make_optimizer), _Guard()
        model.register_forward_hook(guard.watch)
        sharded.backward = guard.backward
        return sharded
