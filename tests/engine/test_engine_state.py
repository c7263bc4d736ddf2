"""What the reference engine promises about saved state and about bad arguments."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import reference_impl as fsdp
from fsdp_conformance import FSDPTest

#: Two ranks saved `known_model()` here, with an SGD whose momentum is 0.5 and whose buffers are all 2.
FORMAT_1 = Path(__file__).with_name("checkpoint-format-1")


def known_model():
    model = nn.Sequential(nn.Linear(2, 3))
    model[0].weight.data = torch.arange(6.0).view(3, 2)
    model[0].bias.data = torch.arange(3.0)
    model.scalar = nn.Parameter(torch.tensor(7.0))
    model.register_buffer("count", torch.tensor(5))
    return model


def blank_model():
    model = known_model()
    for tensor in model.state_dict().values():
        tensor.zero_()
    return model


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_format_1_loads_into_an_unsharded_model():
    state = blank_model().state_dict()
    dcp.load({"model": state}, checkpoint_id=FORMAT_1, no_dist=True)
    assert_close(state, known_model().state_dict())


class TestEngineState(FSDPTest):
    world_size = 3

    def shard(self, model, **options):
        return fsdp.fully_shard(model, mesh=init_device_mesh(self.device.type, (self.world_size,)), **options)

    def test_format_1_keeps_loading(self):
        model = self.shard(blank_model())
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        fsdp.load_checkpoint(FORMAT_1, model, optimizer)
        assert_close(fsdp.full_state_dict(model), known_model().state_dict())
        state = fsdp.full_optimizer_state_dict(model, optimizer)["state"]
        expected = {name: torch.full_like(param, 2) for name, param in known_model().named_parameters()}
        assert_close({name: entries["momentum_buffer"] for name, entries in state.items()}, expected)
        assert optimizer.param_groups[0]["momentum"] == 0.5

    def test_checkpoint_that_one_rank_cannot_read_changes_nothing_on_any(self):
        folder = self.context.shared_folder(tuple(range(self.world_size))) / str(self.rank)
        shutil.copytree(FORMAT_1, folder)
        if self.rank == 1:
            (folder / "__0_0.distcp").write_bytes(b"")
        model = self.shard(blank_model())
        with pytest.raises(RuntimeError, match="not a readable checkpoint" if self.rank == 1 else "another"):
            fsdp.load_checkpoint(folder, model)
        assert_close(fsdp.full_state_dict(model), blank_model().state_dict())

    def test_another_ranks_local_state_is_refused(self):
        model = self.shard(known_model())
        with pytest.raises(RuntimeError, match="nothing was loaded"):
            fsdp.load_local_state_dict(model, self.exchange(fsdp.local_state_dict(model))[0])

    def test_meta_model_loads_after_to_empty(self):
        model = self.shard(known_model().to("meta"))
        with pytest.raises(RuntimeError, match="to_empty"):
            model(torch.ones(2, device=self.device))
        fsdp.load_full_state_dict(model.to_empty(device=self.device), known_model().state_dict())
        assert_close(model(torch.ones(2, device=self.device)).cpu(), known_model()(torch.ones(2)))

    def test_tie_across_units_survives_an_initialiser_that_assigns(self):
        def assign(layer):
            layer.weight = nn.Parameter(torch.ones(3, 3, device=self.device))

        model = nn.Sequential(*(nn.Linear(3, 3, bias=False, device="meta") for _ in range(2)))
        model[1].weight = model[0].weight
        for module in (*model, model):
            self.shard(module, param_init_fn=assign)
        assert model[1].weight is model[0].weight

    def test_state_keeps_extra_state_and_the_dtypes_of_buffers(self):
        class Noted(nn.BatchNorm1d):
            def get_extra_state(self):
                return {"note": 1}

        model = self.shard(Noted(3), mp_policy=fsdp.MixedPrecisionPolicy(buffer_dtype=torch.bfloat16))
        assert model.running_var.dtype == torch.bfloat16
        assert_close(fsdp.full_state_dict(model), Noted(3).state_dict())

    def test_optimizer_state_of_an_ignored_parameter(self):
        model = known_model().to(self.device)
        self.shard(model, ignored_params={model[0].bias})
        optimizer = torch.optim.SGD(model.parameters())
        fsdp.load_checkpoint(FORMAT_1, model, optimizer)
        assert optimizer.state[model[0].bias]["momentum_buffer"].tolist() == [2, 2, 2]

    def test_state_through_an_unsharded_parent(self):
        parent = nn.Sequential(fsdp.FullyShardedDataParallel(blank_model(), device_id=self.device))
        state = nn.Sequential(known_model()).state_dict()
        parent.load_state_dict(state)
        assert_close(parent.state_dict(), state, check_device=False)

    def test_apply_initialises_whole_parameters(self):
        policy = fsdp.always_wrap_policy
        model = fsdp.FullyShardedDataParallel(blank_model(), auto_wrap_policy=policy, device_id=self.device)
        model.apply(lambda module: type(module) is nn.Linear and nn.init.eye_(module.weight))
        assert_close(model.state_dict()["0.weight"].cpu(), torch.eye(3, 2))

    def test_bad_arguments_name_the_cause(self):
        wrapper, hybrid = fsdp.FullyShardedDataParallel, fsdp.ShardingStrategy.HYBRID_SHARD
        calls = {
            "or a list of them": lambda: self.shard((known_model(),)),
            "None or a factor of": lambda: self.shard(known_model(), reshard_after_forward=5),
            "must be positive": lambda: self.shard(known_model()).clip_grad_norm_(1.0, norm_type=0),
            "assign=True": lambda: wrapper(known_model()).load_state_dict({}, assign=True),
            "not have a method": lambda: fsdp.register_fsdp_forward_method(self.shard(known_model()), "run"),
            "HSDP needs": lambda: wrapper(known_model(), dist.group.WORLD, hybrid),
            "must be callable": lambda: wrapper(known_model(), auto_wrap_policy={nn.Linear}),
            "ignored_modules expects": lambda: wrapper(known_model(), ignored_modules=["0"]),
        }
        for message, call in calls.items():
            with pytest.raises(ValueError, match=message):
                call()
