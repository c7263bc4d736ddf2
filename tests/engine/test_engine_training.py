"""What the reference engine does beyond the spec, while training."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import reference_impl as fsdp
from fsdp_conformance import FSDPTest


def mlp():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(5, 3))

    def forward(self, x):
        return self.rows[: len(x)]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Parameter(torch.randn(3, dtype=torch.float64))
        self.narrow = nn.Parameter(torch.randn(3))
        self.counts = nn.Parameter(torch.tensor([2**40 + 1, 2, 3]), requires_grad=False)

    def forward(self, x):
        return x * self.wide * self.narrow * (self.counts % 5)


class TestEngineTraining(FSDPTest):
    def pair(self, factory=mlp, **options):
        """A sharded model and its plain twin. Every rank feeds `self.x`, so their gradients are equal."""
        torch.manual_seed(0)
        model = factory().to(self.device)
        self.x = torch.randn(4, 3).to(self.device)
        plain = copy.deepcopy(model)
        mesh = init_device_mesh(self.device.type, (self.world_size,))
        for module in (*model.children(), model):
            fsdp.fully_shard(module, mesh=mesh, **options)
        return model, plain

    def check(self, run, factory=mlp):
        model, plain = self.pair(factory)
        run(model)
        run(plain)
        expected = {name: p.grad if p.grad is None else p.grad.cpu() for name, p in plain.named_parameters()}
        assert_close(fsdp.full_gradients(model), expected)

    def test_gradient_penalty(self):
        def run(model):
            x = self.x.clone().requires_grad_()
            output = model(x).square().sum()
            (slope,) = torch.autograd.grad(output, x, create_graph=True)
            (output + slope.square().sum()).backward()

        self.check(run)

    def test_output_that_is_a_view_of_a_parameter(self):
        self.check(lambda m: m(self.x).sum().backward(), lambda: nn.Sequential(Table(), nn.Linear(3, 2)))

    def test_unit_of_several_dtypes(self):
        self.check(lambda model: model(self.x).sum().backward(), Mixed)

    def test_first_forward_in_inference_mode(self):
        def run(model):
            with torch.inference_mode():
                model(self.x)
            model(self.x).sum().backward()

        self.check(run)

    def test_tensor_hook_on_a_parameter_sees_the_whole_gradient(self):
        def run(model):
            mask = torch.ones(5, 3, device=self.device).tril()
            model[0].weight.register_hook(lambda grad: grad * mask)
            model(self.x).sum().backward()

        self.check(run)

    def test_zeroing_discards_gradients_that_wait_for_a_sync(self):
        for set_to_none in (True, False):
            model, plain = self.pair()
            model.set_requires_gradient_sync(False)
            model(self.x * 7).sum().backward()
            torch.optim.SGD(model.parameters()).zero_grad(set_to_none)
            model.set_requires_gradient_sync(True)
            for each in (model, plain):
                each(self.x).sum().backward()
            assert_close(fsdp.full_gradients(model)["0.weight"], plain[0].weight.grad.cpu())

    def test_float16_reduction_keeps_the_smallest_and_the_largest_number(self):
        policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.float16)
        for value in (2.0**-24, 65504.0):
            model, _ = self.pair(lambda: nn.Linear(3, 2, bias=False), mp_policy=policy)
            model(torch.full((1, 3), value, device=self.device)).backward(self.x.new_ones(1, 2).half())
            assert fsdp.full_gradients(model)["weight"].unique().tolist() == [value]

    def test_module_zero_grad_after_a_backward_that_raised(self):
        def run(model):
            model(self.x).sum().backward()
            x = self.x.clone().requires_grad_()
            x.register_hook(lambda _: 1 / 0)  # while the first unit still shows its full parameters
            with pytest.raises(ZeroDivisionError):
                model(x).sum().backward()
            model.zero_grad()
            model(self.x).sum().backward()

        self.check(run)

    def test_module_that_two_units_share(self):
        def sharing():
            shared = nn.Linear(3, 3)
            return nn.Sequential(nn.Sequential(shared, nn.Tanh()), nn.Sequential(nn.Tanh(), shared))

        self.check(lambda model: model(self.x).sum().backward(), sharing)

    def test_full_parameters_keep_the_users_attributes(self):
        model, _ = self.pair()
        model[0].weight.tag, seen = "mine", []
        model[0].register_forward_pre_hook(
            lambda layer, _: seen.append((layer.weight.shape, layer.weight.tag))
        )
        model(self.x)
        assert seen == [((5, 3), "mine")]

    def test_unshard_and_reshard(self):
        model, plain = self.pair()
        shard = model[0].weight
        model[0].unshard()
        assert torch.equal(model[0].weight, plain[0].weight)
        model[0].reshard()
        assert model[0].weight is shard

    def test_order_check_is_small_and_can_be_switched_off(self):
        model, _ = self.pair()
        for enabled in (True, False):
            model.set_order_check(enabled)
            with self.collectives() as seen:
                model(self.x).sum().backward()
            assert any("all_reduce" in str(collective) for collective in seen) == enabled

    def test_replacing_a_sharded_parameter_is_refused(self):
        model, _ = self.pair()
        model[0].bias = nn.Parameter(torch.zeros(5, device=self.device))
        with pytest.raises(RuntimeError, match="'bias' was replaced"):
            model(self.x)

    def test_scaler_grows_after_enough_good_steps(self):
        model, _ = self.pair()
        optimizer = torch.optim.SGD(model.parameters())
        scaler, scales = fsdp.ShardedGradScaler(init_scale=4, growth_interval=2), []
        for _ in range(4):
            scaler.scale(model(self.x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [4, 8, 8, 16]

    def test_wrapper_strategies(self):
        alone = [dist.new_group([rank]) for rank in range(self.world_size)][self.rank]
        for strategy in fsdp.ShardingStrategy:
            _, plain = self.pair()
            model = fsdp.FullyShardedDataParallel(
                copy.deepcopy(plain),
                process_group=(alone, dist.group.WORLD) if "HYBRID" in strategy.name else None,
                sharding_strategy=strategy,
                auto_wrap_policy=fsdp.ModuleWrapPolicy([nn.Linear]),
                device_id=self.device,
            )
            with model.no_sync():
                model(self.x * self.rank).sum().backward()
            model(self.x).sum().backward()
            (plain(self.x * 0).sum() / 2 + plain(self.x).sum() * 1.5).backward()
            assert_close(model.clip_grad_norm_(1.0), nn.utils.clip_grad_norm_(plain.parameters(), 1.0))
