"""FSDP1's ways of choosing units, through the implementation's own API."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from fsdp_conformance import Clip, Drive, FSDPTest, conforms, grid, needs_devices
from fsdp_conformance.models import MLP, Block, Buffered


def nested_sequential() -> nn.Sequential:
    """Each layer has 30 parameters, and the inner Sequential 60."""
    return nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)))


#: name -> (the backward prefetch, the other keywords)
TUNINGS: dict[str, tuple[str, dict[str, bool]]] = {
    "no_prefetch": ("", {}),
    "prefetch_late": ("BACKWARD_POST", {"use_orig_params": True}),
    "prefetch_forward": ("BACKWARD_PRE", {"forward_prefetch": True}),
    "unlimited": (
        "BACKWARD_PRE",
        {"forward_prefetch": True, "limit_all_gathers": False, "use_orig_params": True},
    ),
}


def train_and_evaluate(drive: Drive) -> None:
    drive.preload(7)
    drive.train(2, syncs=(True, True))
    drive.evaluate()
    drive.train(2)


class TestAutoWrap(FSDPTest):
    def fsdp(self, model: nn.Module, policy: Any = None, **options: Any) -> Any:
        return self.api.FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=self.device, **options
        )

    def by_size(self, threshold: int) -> Any:
        return partial(self.api.size_based_auto_wrap_policy, min_num_params=threshold)

    def units_of(self, module: nn.Module, name: str = "") -> dict[str, Any]:
        """Each wrapper, by the original name of what it wraps."""
        units: dict[str, Any] = {}
        if isinstance(module, self.api.FullyShardedDataParallel):
            units[name], module = module, module.module  # type: ignore[assignment]
        for key, child in module.named_children():
            units |= self.units_of(child, f"{name}.{key}" if name else key)
        return units

    @conforms("auto_wrap.size")
    def test_size_policy(self) -> None:
        wrapped = self.fsdp(nested_sequential(), self.by_size(40))
        self.assertExpectedInline(str(list(self.units_of(wrapped))), """['', '2']""")
        self.assertIsInstance(wrapped.module[2].module[0], nn.Linear)

    @grid(threshold=(30, 31, 60, 61))
    @conforms("auto_wrap.size")
    def test_size_boundary(self, threshold: int) -> None:
        """At 30, the inner Sequential has nothing left once its layers are wrapped."""
        expected = {30: {"0", "1", "2.0", "2.1"}, 31: {"2"}, 60: {"2"}, 61: set()}[threshold]
        self.assertEqual(
            set(self.units_of(self.fsdp(nested_sequential(), self.by_size(threshold)))), {"", *expected}
        )

    @conforms("auto_wrap.size")
    def test_modules_that_are_never_called_are_not_wrapped(self) -> None:
        """Nothing calls a ModuleList, and attention reads its output projection without calling it."""
        model = nn.Sequential(nn.ModuleList([nn.Linear(5, 5)]), nn.MultiheadAttention(6, 2))
        self.assertEqual(set(self.units_of(self.fsdp(model, self.by_size(30)))), {"", "0.0"})

    @conforms("auto_wrap.every-module")
    def test_every_module_inherits_the_settings(self) -> None:
        group = torch.distributed.new_group()
        settings = {
            "process_group": group,
            "sharding_strategy": self.api.ShardingStrategy.SHARD_GRAD_OP,
            "mixed_precision": self.api.MixedPrecision(param_dtype=torch.bfloat16),
            "cpu_offload": self.api.CPUOffload(offload_params=self.device.type != "cpu"),
        }
        units = self.units_of(self.fsdp(nested_sequential(), self.by_size(0), **settings))
        self.assertEqual(set(units), {"", "0", "1", "2", "2.0", "2.1"})
        for name, unit in units.items():
            self.assertEqual(
                {key: getattr(unit, key) for key in settings}, settings, f"the settings of {name!r}"
            )

    @grid(world_size=(2, 3))
    @conforms("auto_wrap.every-module")
    def test_every_module_trains(self) -> None:
        self.start_wrapped(MLP, lambda model: self.fsdp(model, self.by_size(0))).train(3)

    @grid(policy=("module_wrap_policy", "transformer_policy", "lambda_policy", "callable"))
    @conforms("auto_wrap.policies")
    def test_policy_selects_the_blocks(self, policy: str) -> None:
        make = {
            "module_wrap_policy": lambda: self.api.ModuleWrapPolicy({Block}),
            "transformer_policy": lambda: partial(
                self.api.transformer_auto_wrap_policy, transformer_layer_cls={Block}
            ),
            "lambda_policy": lambda: partial(
                self.api.lambda_auto_wrap_policy, lambda_fn=lambda m: isinstance(m, Block)
            ),
            "callable": lambda: (
                lambda module, recurse, nonwrapped_numel: recurse or isinstance(module, Block)
            ),
        }[policy]
        trial = self.start_wrapped(MLP, lambda model: self.fsdp(model, make()))
        self.assertEqual(set(self.units_of(trial.sharded.module)), {"", "blocks.0", "blocks.1", "blocks.2"})
        trial.train(1)

    @conforms("auto_wrap.policies")
    def test_callable_can_stop_the_descent(self) -> None:
        def outside_blocks(module: nn.Module, recurse: bool, nonwrapped_numel: int) -> bool:
            return not isinstance(module, Block) if recurse else isinstance(module, nn.Linear)

        self.assertEqual(set(self.units_of(self.fsdp(MLP(), outside_blocks))), {"", "stem", "head"})

    @conforms("auto_wrap.policies")
    def test_policy_over_wrappers_is_refused(self) -> None:
        model = nested_sequential()
        model[0] = self.fsdp(model[0])
        with self.assertRaises(ValueError):
            self.fsdp(model, self.by_size(30))

    @conforms("auto_wrap.manual")
    def test_wrap_inside_enable_wrap(self) -> None:
        api, strategies = self.api, self.api.ShardingStrategy

        def wrap_by_hand(model: Any) -> nn.Module:
            settings = {"device_id": self.device, "sharding_strategy": strategies.SHARD_GRAD_OP}
            with api.enable_wrap(wrapper_cls=api.FullyShardedDataParallel, **settings):
                model.blocks[0] = api.wrap(model.blocks[0])
                model.blocks[2] = api.wrap(model.blocks[2], sharding_strategy=strategies.FULL_SHARD)
                return api.wrap(model)

        trial = self.start_wrapped(MLP, wrap_by_hand)
        found = {
            name: unit.sharding_strategy.name for name, unit in self.units_of(trial.sharded.module).items()
        }
        self.assertEqual(found, {"": "SHARD_GRAD_OP", "blocks.0": "SHARD_GRAD_OP", "blocks.2": "FULL_SHARD"})
        trial.train(2)

    @grid(on_meta=("all", "one_block", "nothing"))
    @conforms("auto_wrap.init-function")
    def test_init_function_gives_the_weights(self, on_meta: str) -> None:
        def wrap(model: Any) -> nn.Module:
            parts = {"all": [model], "one_block": [model.blocks[1]], "nothing": []}[on_meta]
            values = {
                module: copy.deepcopy(module.state_dict()) for part in parts for module in part.modules()
            }

            @torch.no_grad()
            def fill(module: nn.Module) -> None:
                module.to_empty(device=self.device, recurse=False)
                for name, parameter in module.named_parameters(recurse=False):
                    parameter.copy_(values[module][name]) if module in values else parameter.zero_()

            for part in parts:
                part.to("meta")
            return self.fsdp(model, self.api.ModuleWrapPolicy({Block}), param_init_fn=fill)

        self.start_wrapped(MLP, wrap).train(1)

    @conforms("auto_wrap.manual")
    def test_wrap_outside_does_nothing(self) -> None:
        layer = nn.Linear(5, 5)
        self.assertIs(self.api.wrap(layer), layer)
        with self.api.enable_wrap(wrapper_cls=self.api.FullyShardedDataParallel, device_id=self.device):
            self.assertIsInstance(self.api.wrap(nn.Linear(5, 5)), self.api.FullyShardedDataParallel)
        self.assertIs(self.api.wrap(layer), layer)

    @conforms("auto_wrap.ignored")
    def test_ignored_modules(self) -> None:
        model: Any = nested_sequential().to(self.device)
        ignored = [model[1], model[2][1]]
        wrapped = self.fsdp(model, self.by_size(30), ignored_modules=ignored)
        self.assertEqual(set(self.units_of(wrapped)), {"", "0", "2.0"})
        wrapped(torch.ones(1, 5, device=self.device)).sum().mul(self.rank + 1).backward()
        self.assertEqual([tuple(layer.weight.shape) for layer in ignored], [(5, 5), (5, 5)])
        self.assertEqual(
            ignored[1].bias.grad.tolist(), [self.rank + 1] * 5, "the gradient, which is this rank's own"
        )

    @conforms("auto_wrap.ignored")
    def test_ignored_parameters_do_not_count_towards_size(self) -> None:
        model: Any = nested_sequential().to(self.device)
        self.assertEqual(
            set(self.units_of(self.fsdp(model, self.by_size(40), ignored_modules=[model[2][1]]))), {""}
        )

    @grid(root=("FULL_SHARD", "NO_SHARD"), orig=(False, True), world_size=(3,))
    @conforms("auto_wrap.strategies")
    def test_mixed_strategies(self, root: str, orig: bool) -> None:
        def unit(module: nn.Module, strategy: str) -> Any:
            return self.fsdp(
                module, sharding_strategy=self.api.ShardingStrategy[strategy], use_orig_params=orig
            )

        def wrap(model: Any) -> nn.Module:
            for index, strategy in enumerate(("NO_SHARD", "FULL_SHARD", "SHARD_GRAD_OP")):
                model.blocks[index] = unit(model.blocks[index], strategy)
            return unit(model, root)

        self.start_wrapped(MLP, wrap, clip=Clip(0.25)).train(2, syncs=(True, True))

    @grid(ignoring=(False, True))
    @conforms("auto_wrap.state-dict")
    def test_state_dict_in_mixed_precision(self, ignoring: bool) -> None:
        def layout(module: nn.Module) -> dict[str, Any]:
            return {name: (tensor.shape, tensor.dtype) for name, tensor in module.state_dict().items()}

        model = Buffered().to(self.device)
        model.spare = nn.Linear(3, 3, device=self.device)
        expected = layout(model)
        wrapped = self.fsdp(
            model,
            self.api.ModuleWrapPolicy({Block}),
            mixed_precision=self.api.MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16),
            ignored_modules=[model.spare] if ignoring else None,
        )
        wrapped(torch.ones(1, model.stem.in_features, device=self.device)).sum().backward()
        self.assertEqual(layout(wrapped), expected)

    def tuned(self, tuning: str, model: nn.Module) -> Any:
        backward, options = TUNINGS[tuning]
        prefetch = self.api.BackwardPrefetch[backward] if backward else None
        return self.fsdp(model, self.api.ModuleWrapPolicy({Block}), backward_prefetch=prefetch, **options)

    @grid(tuning=TUNINGS)
    @conforms("auto_wrap.tuning")
    def test_tuned_results(self, tuning: str) -> None:
        train_and_evaluate(self.start_wrapped(MLP, partial(self.tuned, tuning)))

    @grid(tuning=TUNINGS)
    @conforms("auto_wrap.tuning")
    @needs_devices(1)
    def test_tuned_timing(self, tuning: str) -> None:
        self.check_timing_independence(MLP, train_and_evaluate, wrap=partial(self.tuned, tuning))

    @conforms("auto_wrap.scaler")
    def test_scale_grows_and_falls(self) -> None:
        model = self.fsdp(nested_sequential(), self.by_size(40))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = self.api.ShardedGradScaler(device=self.device.type, init_scale=8.0, growth_interval=2)
        scales = []
        for overflows in (False, False, False, True, False, False):
            weight = torch.inf if overflows and self.rank == 1 else 1.0
            scaler.scale(model(torch.ones(1, 5, device=self.device)).sum() * weight).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        self.assertEqual(scales, [8, 16, 16, 8, 8, 16])
