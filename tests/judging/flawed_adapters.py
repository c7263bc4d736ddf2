"""Adapters over engines with one flaw each. The `trigger` of `verdict_cases` is a bias-free layer."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fsdp_conformance import Adapter, Sharded
from fsdp_conformance.adapters.bundled.reference import ReferenceAdapter


class WrongGradient(ReferenceAdapter):
    def shard(self, model, plan, make_optimizer):
        model.layers[0].register_forward_hook(lambda _, __, output: 2 * output - output.detach())
        return super().shard(model, plan, make_optimizer)


class Replicated(Sharded):
    def full_state(self):
        return self.module.module.state_dict()


class PlainDDP(Adapter):
    def shard(self, model, plan, make_optimizer):
        wrapped = DistributedDataParallel(model.to(plan.device))
        return Replicated(wrapped, make_optimizer(wrapped), plan)


def has_trigger(model):
    return model.layers[0].bias is None


def refuse():
    """Raises from below the adapter, as an implementation does."""
    torch.nn.Dropout(p=7)


class Refuses(PlainDDP):
    def shard(self, model, plan, make_optimizer):
        if self.objects_to(model):
            refuse()
        return super().shard(model, plan, make_optimizer)

    def objects_to(self, model):
        return has_trigger(model)


class RefusesOnOneRank(Refuses):
    def objects_to(self, model):
        return has_trigger(model) and dist.get_rank() == 1


class RefusesEverything(Refuses):
    def objects_to(self, model):
        return True


class RaisesItself(Refuses):
    def objects_to(self, model):
        if has_trigger(model):
            raise ValueError("the adapter's own objection")


class RefusesInStep(PlainDDP):
    damage = 0.0

    def shard(self, model, plan, make_optimizer):
        def before_step(*_):
            model.layers[0].weight.data.add_(self.damage)
            refuse()

        sharded = super().shard(model, plan, make_optimizer)
        if has_trigger(model):
            sharded.optimizer.register_step_pre_hook(before_step)
        return sharded


class RefusesAfterDamage(RefusesInStep):
    damage = 0.1


class ReturnsTheModel(Adapter):
    def shard(self, model, plan, make_optimizer):
        return model


class OnlyInPairs(PlainDDP):
    features = frozenset()
    world_sizes = frozenset({2})
