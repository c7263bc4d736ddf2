"""Adapters, and the engines that share their file, with one peculiarity each."""

import math

import torch
from torch import nn

from fsdp_conformance import FSDP2Adapter, Refusal, Unsupported
from fsdp_conformance.adapters.bundled.fsdp2 import FSDP2Sharded
from fsdp_conformance.adapters.bundled.reference import ReferenceAdapter


class Clipping(FSDP2Adapter):
    """`clip` stands in for the infinity norm, which a case lets an engine refuse."""

    def shard(self, model, plan, make_optimizer):
        sharded = super().shard(model, plan, make_optimizer)
        if plan.clip and plan.clip.norm_type == math.inf:
            self.clip(sharded.module)
        return FSDP2Sharded(sharded.module, sharded.optimizer, plan)


class WrongKeyword(Clipping):
    def clip(self, model):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, norm_typ=math.inf)


class WrongMethod(Clipping):
    def clip(self, model):
        model.clip_grad_nrom()


def misspelling_helper(model):
    return model.parameters().lenght


class SlipInAHelper(Clipping):
    def clip(self, model):
        misspelling_helper(model)


class Engine:
    def refuse(self):
        raise NotImplementedError("the infinity norm is not supported")

    def crash(self):
        torch.ones(2, 2).mm(torch.ones(2))

    def read_freed_storage(self):
        weight = torch.ones(2, 2)
        weight.untyped_storage().resize_(0)
        weight.t()

    def slip(self):
        return self.missing


class Undeclared(Clipping):
    def clip(self, model):
        Engine().refuse()


class Declared(Undeclared):
    refusals = (Refusal(RuntimeError, "infinity * not supported"),)


class DeclaresAnotherType(Undeclared):
    refusals = (Refusal("ValueError", "infinity norm"),)


class Crashes(Declared):
    def clip(self, model):
        Engine().crash()


class ReadsFreedStorage(Declared):
    def clip(self, model):
        Engine().read_freed_storage()


class Slips(Declared):
    def clip(self, model):
        Engine().slip()


class DeclaresEverything(Clipping):
    refusals = (Refusal(Exception, "*"),)


class LoadsAPart(ReferenceAdapter):
    """Refuses a load while there are gradients, after `share` of it."""

    share = 0.5

    def shard(self, model, plan, make_optimizer):
        sharded = super().shard(model, plan, make_optimizer)
        load = sharded.load_full_state

        def load_full_state(state):
            if all(parameter.grad is None for parameter in model.parameters()):
                return load(state)
            load(model.state_dict() | dict(list(state.items())[: int(self.share * len(state))]))
            return Engine().refuse()

        sharded.load_full_state = load_full_state
        return sharded


class LoadsNothing(LoadsAPart):
    share = 0


class LoadsAll(LoadsAPart):
    share = 1


class DamagesInForward(ReferenceAdapter):
    def shard(self, model, plan, make_optimizer):
        def damage_and_refuse(*_):
            sharded.optimizer.param_groups[0]["params"][0].data.add_(1)
            Engine().refuse()

        sharded = super().shard(model, plan, make_optimizer)
        if plan.clip.norm_type == math.inf:
            model.register_forward_pre_hook(damage_and_refuse, prepend=True)
        return sharded


class GradientsUnreadable(ReferenceAdapter):
    method = "full_grads"

    def shard(self, model, plan, make_optimizer):
        sharded = super().shard(model, plan, make_optimizer)
        if plan.clip and plan.clip.norm_type == math.inf:
            setattr(sharded, self.method, lambda: Engine().refuse())
        return sharded


class StateUnreadable(GradientsUnreadable):
    method = "full_state"


class InventsAFeature(ReferenceAdapter):
    missing = "odd-sizes"

    def shard(self, model, plan, make_optimizer):
        raise Unsupported("not for this model", [self.missing])


class NamesAnUnneededFeature(InventsAFeature):
    missing = "hybrid"


class RoundsMasterWeights(ReferenceAdapter):
    def shard(self, model, plan, make_optimizer):
        for parameter in model.parameters():
            parameter.data = parameter.data.to(plan.precision.param).float()
        return super().shard(model, plan, make_optimizer)


class OnlyBfloat16(ReferenceAdapter):
    dtypes = (torch.bfloat16,)
