"""The engine has one API: what `reference_impl` offers behaves as PyTorch's does."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import reference_impl as fsdp
from fsdp_conformance import FSDPTest
from reference_impl.fsdp import api, fully_sharded_data_parallel, sharded_grad_scaler


def test_top_level_names_are_the_objects_of_the_drop_in():
    for module in (fsdp.fsdp, fsdp.fsdp.wrap, api):
        assert [name for name in module.__all__ if getattr(fsdp, name) is not getattr(module, name)] == []
    assert fsdp.ShardedGradScaler is sharded_grad_scaler.ShardedGradScaler
    assert fsdp.FullyShardedDataParallel is fully_sharded_data_parallel.FullyShardedDataParallel
    assert fsdp.CPUOffload is fully_sharded_data_parallel.CPUOffload


class TestOneAPI(FSDPTest):
    def shard(self, model, **options):
        return fsdp.fully_shard(model, mesh=init_device_mesh(self.device.type, (self.world_size,)), **options)

    def layers(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)).to(self.device)

    def loss(self, model):
        return model(torch.ones(2, 4, device=self.device)).square().sum()

    def test_pytorchs_clipping_and_the_engines_see_the_full_gradients(self):
        for clip in (nn.utils.clip_grad_norm_, fsdp.clip_grad_norm_):
            model, plain = self.shard(self.layers()), self.layers()
            for each in (model, plain):
                self.loss(each).backward()
            norm = clip(model.parameters(), 0.1)
            assert_close(
                norm.item(), nn.utils.clip_grad_norm_(plain.parameters(), 0.1).item(), rtol=1e-5, atol=0
            )
            assert_close(fsdp.full_gradients(model)["0.weight"], plain[0].weight.grad.cpu())

    def test_shards_that_are_initialised_after_to_empty_differ(self):
        model = self.shard(nn.Linear(4, 6, device="meta")).to_empty(device=self.device)
        torch.manual_seed(0)
        model.reset_parameters()
        assert len(fsdp.full_state_dict(model)["weight"].unique(dim=0)) == 6

    def test_placement_function_takes_effect(self):
        model = self.shard(nn.Linear(4, 6, bias=False), shard_placement_fn=lambda _: Shard(1))
        assert model.weight.to_local().shape == (6, 2)

    def test_tuning_method_takes_effect(self):
        model, gathers = self.shard(self.layers()), {}
        model.set_order_check(False)
        for reshard in (True, False):
            model.set_reshard_after_backward(reshard)
            self.loss(model).backward()
            with self.collectives() as seen:
                self.loss(model).backward()
            gathers[reshard] = sum(collective.kind == "all_gather" for collective in seen)
        assert gathers == {True: 1, False: 0}

    def test_wrapper_takes_a_state_dict_type(self):
        model = fsdp.FullyShardedDataParallel(self.layers())
        with model.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT):
            assert model.state_dict()["0.weight"].to_local().shape == (3, 4)

    def test_scaler_needs_only_the_ranks_of_the_mesh(self):
        alone = [dist.new_group([rank]) for rank in range(self.world_size)][self.rank]
        model = fsdp.fully_shard(self.layers(), mesh=DeviceMesh.from_group(alone, self.device.type))
        optimizer, scaler = torch.optim.SGD(model.parameters()), fsdp.ShardedGradScaler(init_scale=4)
        scaler.scale(self.loss(model) * (torch.inf if self.rank else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == (2 if self.rank else 4)
