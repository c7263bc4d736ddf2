"""What each option and method of FSDP1 changes."""

from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdp_conformance import (
    UNIT_SGD,
    FSDPTest,
    PerRank,
    Precision,
    Wrapper,
    conforms,
    grid,
    needs_devices,
    reduce_scatter_single,
)
from fsdp_conformance.models import MLP, Block, Buffered, ConvNet, Stack, Summed

#: prefetch -> the gathers issued in backward when the last unit computes, and when it reduces
BACKWARD_PREFETCHES = {"BACKWARD_PRE": (2, 2), "BACKWARD_POST": (1, 2), "none": (1, 1)}


def note_dtypes(modules: dict[str, nn.Module]) -> dict[str, torch.dtype]:
    """The dtype of each module's input, once it has run."""
    dtypes: dict[str, torch.dtype] = {}
    for name, module in modules.items():
        module.register_forward_hook(lambda _, args, __, name=name: dtypes.__setitem__(name, args[0].dtype))
    return dtypes


class WrapperTest(FSDPTest):
    def fsdp(self, module: nn.Module, **options: Any) -> Any:
        return self.api.FullyShardedDataParallel(module, device_id=self.device, **options)


class TestWrapperOptions(WrapperTest):
    @grid(strategy=("FULL_SHARD", "NO_SHARD"), dtype=(torch.float32, torch.bfloat16))
    @conforms("wrapper_options.comm-hook")
    def test_communication_hook(self, strategy: str, dtype: torch.dtype) -> None:
        def sum_and_add(state: float, gradient: Tensor, shard: Tensor | None = None) -> None:
            gradient.add_(state * gradient.element_size())
            dist.all_reduce(gradient) if shard is None else reduce_scatter_single(shard, gradient)

        through = Wrapper(
            {"sharding_strategy": self.api.ShardingStrategy[strategy]},
            lambda model: model.register_comm_hook(4.0, sum_and_add),
        )
        drive = self.drive(Summed, through=through, precision=Precision(dtype), optimizer=UNIT_SGD)
        drive.train(1, weight=PerRank(lambda place: place + 1.0))
        drive.check_all_weights_equal(-3 - 8 * dtype.itemsize)

    @conforms("wrapper_options.apply")
    def test_apply(self) -> None:
        def number(module: nn.Module) -> None:
            if isinstance(module, nn.Linear):
                module.weight.data.copy_(
                    torch.linspace(-1, 1, module.weight.numel()).view_as(module.weight) / 2
                )

        trial, plain = self.start(MLP, through=Wrapper()), MLP()
        plain.load_state_dict(trial.origin)
        with trial.loading(plain.apply(number).state_dict()):
            trial.sharded.module.apply(number)
        trial.train(2)

    @conforms("wrapper_options.apply")
    def test_apply_before_the_root_is_wrapped(self) -> None:
        def wrap(model: Any) -> nn.Module:
            model.blocks[1] = self.fsdp(model.blocks[1]).apply(lambda _: None)
            return self.fsdp(model)

        self.start_wrapped(MLP, wrap).train(2)

    @grid(prefetch=BACKWARD_PREFETCHES)
    @conforms("wrapper_options.prefetch")
    def test_backward_prefetch(self, prefetch: str) -> None:
        mode = getattr(self.api.BackwardPrefetch, prefetch, None)
        drive = self.drive(partial(Stack, (8,) * 4), through=Wrapper({"backward_prefetch": mode}))
        issued: list[int] = []
        drive.model.layers[2].module.register_forward_hook(
            lambda _, __, output: (
                output.register_hook(lambda _: issued.append(len(self.collectives_so_far())))
                and output.clone()
            )
        )
        forward = drive.forward()
        start = len(self.collectives_so_far())
        with self.collectives() as seen:
            drive.backward(forward)
        moments = (issued[0] - start, [c.scatters_sums for c in seen].index(True))
        self.assertEqual(
            tuple(sum(c.kind == "all_gather" for c in seen[:moment]) for moment in moments),
            BACKWARD_PREFETCHES[prefetch],
        )

    @grid(prefetch=(False, True))
    @conforms("wrapper_options.prefetch")
    def test_forward_prefetch(self, prefetch: bool) -> None:
        drive = self.drive(partial(Stack, (8,) * 4), through=Wrapper({"forward_prefetch": prefetch}))
        drive.train(1)
        start, issued = len(self.collectives_so_far()), []
        for layer in drive.model.layers:
            layer.module.register_forward_pre_hook(
                lambda *_: issued.append(
                    sum(c.kind == "all_gather" for c in self.collectives_so_far()[start:])
                )
            )
        drive.forward()
        self.assertEqual(issued, [2, 3, 3] if prefetch else [1, 2, 3])

    @grid(exempt=(False, True))
    @conforms("wrapper_options.precision")
    def test_batch_norms(self, exempt: bool) -> None:
        model: Any = ConvNet()
        dtypes = note_dtypes({"norm": model.stages[0][1], "next": model.stages[0][2]})
        precision = self.api.MixedPrecision(
            torch.bfloat16,
            buffer_dtype=torch.bfloat16,
            **({} if exempt else {"_module_classes_to_ignore": ()}),
        )
        wrapped = self.fsdp(
            model, mixed_precision=precision, auto_wrap_policy=self.api.ModuleWrapPolicy({nn.Sequential})
        )
        wrapped(torch.ones(2, 3, 5, 5, device=self.device)).sum().backward()
        self.assertEqual(
            dtypes, {"norm": torch.float32 if exempt else torch.bfloat16, "next": torch.bfloat16}
        )

    @grid([{}, {"orig": True}, {"strategy": "NO_SHARD"}], keep=(False, True))
    @conforms("wrapper_options.precision")
    def test_low_precision_gradients(
        self, keep: bool, orig: bool = False, strategy: str = "FULL_SHARD"
    ) -> None:
        precision = self.api.MixedPrecision(torch.bfloat16, keep_low_precision_grads=keep)
        sharding = self.api.ShardingStrategy[strategy]
        model = self.fsdp(
            Block(), mixed_precision=precision, use_orig_params=orig, sharding_strategy=sharding
        )
        model(torch.ones(1, 11, device=self.device)).sum().backward()
        found = {p.grad.dtype for p in model.parameters() if p.grad is not None}
        self.assertEqual(found, {torch.bfloat16 if keep else torch.float32})

    @grid([{"root": False, "inner": False}, {"root": True, "inner": False}, {"root": False, "inner": True}])
    @conforms("wrapper_options.precision")
    def test_input_casts(self, root: bool, inner: bool) -> None:
        def unit(module: nn.Module, casts: bool) -> nn.Module:
            return self.fsdp(
                module,
                mixed_precision=self.api.MixedPrecision(
                    torch.bfloat16, cast_forward_inputs=casts, cast_root_forward_inputs=root
                ),
            )

        model: Any = Summed()
        dtypes = note_dtypes({"root": model, "inner": model.layers[0]})
        model.layers[0] = unit(model.layers[0], inner)
        unit(model, False)(torch.ones(7, 3, device=self.device))
        self.assertEqual(
            [dtypes[name] == torch.bfloat16 for name in ("root", "inner")], [root, root or inner]
        )

    @grid(world_size=(4,))
    @conforms("wrapper_options.own-groups")
    @needs_devices(4)
    def test_hybrid_groups_of_its_own(self) -> None:
        options = {
            "sharding_strategy": self.api.ShardingStrategy.HYBRID_SHARD,
            "auto_wrap_policy": self.api.ModuleWrapPolicy({Block}),
        }
        with mock.patch.object(torch.get_device_module(self.device), "device_count", return_value=2):
            trial = self.start_wrapped(MLP, partial(self.fsdp, **options))
        with self.collectives() as seen:
            trial.accumulate()
        self.assertEqual(
            {c.ranks for c in seen if c.kind == "all_gather"}, {(0, 1) if self.rank < 2 else (2, 3)}
        )
        trial.step()
        trial.train(1)

    @conforms("wrapper_options.selection")
    def test_custom_policy(self) -> None:
        strategies = self.api.ShardingStrategy

        def wrap(model: Any) -> nn.Module:
            choices = {model.blocks[0]: True, model.blocks[2]: {"sharding_strategy": strategies.NO_SHARD}}
            return self.fsdp(
                model, auto_wrap_policy=self.api.CustomPolicy(lambda module: choices.get(module, False))
            )

        trial = self.start_wrapped(MLP, wrap)
        trial.train(2)
        root, units_in = trial.sharded.module, self.api.FullyShardedDataParallel.fsdp_modules
        found = [
            (unit.check_is_root(), unit.sharding_strategy.name)
            for unit in (*units_in(root), *units_in(root, root_only=True))
        ]
        self.assertEqual(
            found, [(True, "FULL_SHARD"), (False, "FULL_SHARD"), (False, "NO_SHARD"), (True, "FULL_SHARD")]
        )

    @grid(by=("parameter", "module"))
    @conforms("wrapper_options.selection")
    def test_ignored_states(self, by: str) -> None:
        model: Any = Summed().to(self.device)
        weight = model.layers[0].weight
        ignored = [weight] if by == "parameter" else [model.layers[0]]
        wrapped = self.fsdp(
            model, ignored_states=ignored, auto_wrap_policy=self.api.ModuleWrapPolicy({type(model.last)})
        )
        wrapped(torch.ones(7, 3, device=self.device)).sum().mul(self.rank + 1).backward()
        found = {} if weight.grad is None else {"weight": weight.grad}
        self.compare.identical("own gradient", found, {"weight": torch.full((7, 3), self.rank + 1.0)})


class TestWrapperChecks(WrapperTest):
    def checking_order(self, model: nn.Module) -> nn.Module:
        level = dist.get_debug_level()
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        try:
            return self.fsdp(model, auto_wrap_policy=self.api.ModuleWrapPolicy({Block}), use_orig_params=True)
        finally:
            dist.set_debug_level(level)

    @conforms("wrapper_options.order-check")
    def test_ranks_that_diverge(self) -> None:
        model = self.checking_order(MLP())
        with self.assertRaises(RuntimeError):
            model(torch.ones(1, 7, device=self.device), route=(self.rank,))

    @conforms("wrapper_options.order-check")
    def test_an_order_that_all_ranks_change(self) -> None:
        trial = self.start_wrapped(MLP, self.checking_order)
        for route in ((0, 1, 2), (1, 0, 2), (2, 1, 0)):
            trial.train(1, route=route)

    @conforms("wrapper_options.selection")
    def test_policy_over_partly_frozen_modules(self) -> None:
        wrap = partial(self.fsdp, auto_wrap_policy=self.api.ModuleWrapPolicy({Block}), use_orig_params=True)
        self.start_wrapped(MLP, wrap, frozen=("blocks.1.up", "stem")).train(2)

    @conforms("wrapper_options.scaler")
    def test_scale(self) -> None:
        scaler = self.api.ShardedGradScaler(self.device.type, init_scale=4.0, growth_interval=2)
        model, x = self.fsdp(Summed()), torch.ones(7, 3, device=self.device)
        optimizers = [UNIT_SGD(list(model.named_parameters())) for _ in range(2)]
        scales: list[Any] = []
        for new_scale in (None, None, 32.0, torch.tensor(2.0, device=self.device)):
            first, (second,) = scaler.scale([model(x).sum(), (x.sum(),)])
            first.backward()
            scaler.step(optimizers[len(scales) % 2])
            scaler.update(new_scale)
            model.zero_grad()
            scales.append((second.item() / x.numel(), scaler.get_scale()))
        self.assertEqual(scales, [(4, 4), (4, 8), (8, 32), (32, 2)])
        self.assertEqual(model(x).unique().tolist(), [-7])

    @conforms("wrapper_options.scaler")
    def test_factors_and_two_optimizers(self) -> None:
        """One rank's overflow in the second model skips only its step, and lowers the scale once."""
        scaler = self.api.ShardedGradScaler(
            self.device.type, init_scale=16.0, backoff_factor=0.25, growth_factor=8.0, growth_interval=1
        )
        models, x = [self.fsdp(Summed()) for _ in range(3)], torch.ones(7, 3, device=self.device)
        optimizers, scales = [UNIT_SGD(list(model.named_parameters())) for model in models], []
        for overflows in (True, False):
            losses = scaler.scale((models[0](x).sum(), models[1](x).sum()))
            self.assertIsInstance(losses, tuple)
            (losses[0] + losses[1]).backward()
            if overflows and self.rank == 1:
                next(models[1].parameters()).grad.fill_(torch.inf)
            for optimizer in optimizers:  # The third has no gradients.
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
            scales.append(scaler.get_scale())
        self.assertEqual([scales, *(m(x).unique().tolist() for m in models)], [[4, 32], [-3], [-1], [1]])

    @grid(by=("policy", "custom_policy", "hand"))
    @conforms("wrapper_options.selection")
    def test_ignored_module_inside_a_unit(self, by: str) -> None:
        """Its parameters stay whole, and its buffers keep their dtype, under every wrapper around it."""
        model: Any = Buffered().to(self.device)
        gate, block = ignored = list(model.blocks[0])
        precision = self.api.MixedPrecision(buffer_dtype=torch.float64)
        policies = {
            "policy": self.api.ModuleWrapPolicy({nn.Sequential, Block}),
            "custom_policy": self.api.CustomPolicy(lambda module: isinstance(module, nn.Sequential | Block)),
        }
        if by == "hand":
            model.blocks[0] = self.fsdp(model.blocks[0], ignored_modules=ignored, mixed_precision=precision)
        options = {} if by == "hand" else {"auto_wrap_policy": policies[by], "ignored_modules": ignored}
        wrapped = self.fsdp(model, mixed_precision=precision, **options)
        wrapped(torch.ones(1, 7, device=self.device)).sum().backward()
        self.assertIs(model.blocks[0][1], block)
        found = [block.up.weight.shape, gate.gain.dtype, model.gate.gain.dtype, model.gate.calls.dtype]
        self.assertEqual(found, [(13, 11), torch.float32, torch.float64, torch.int64])

    @conforms("wrapper_options.selection")
    def test_classes_that_a_size_policy_leaves_alone(self) -> None:
        policy = partial(
            self.api.size_based_auto_wrap_policy,
            min_num_params=1,
            force_leaf_modules={Block},
            exclude_wrap_modules={nn.LayerNorm},
        )
        model = nn.Sequential(Block(), nn.LayerNorm(3), nn.Linear(3, 3), nn.MultiheadAttention(4, 2))
        wrappers = self.api.FullyShardedDataParallel.fsdp_modules(self.fsdp(model, auto_wrap_policy=policy))
        found = [
            type(wrapper.module).__name__.removeprefix("NonDynamicallyQuantizable") for wrapper in wrappers
        ]
        self.assertEqual(sorted(found), ["Linear", "Linear", "MultiheadAttention", "Sequential"])

    @grid(policy=("always", "size"))
    @conforms("wrapper_options.precision")
    def test_batch_norms_under_a_function(self, policy: str) -> None:
        model: Any = ConvNet()
        dtypes = note_dtypes({"norm": model.stages[0][1], "next": model.stages[0][2]})
        model.stages = nn.Sequential(*model.stages)
        model.forward = lambda x: model.head(model.stages(x).mean((2, 3)))
        chosen = self.api.always_wrap_policy if policy == "always" else self.api.size_based_auto_wrap_policy
        wrapped = self.fsdp(
            model, mixed_precision=self.api.MixedPrecision(torch.bfloat16), auto_wrap_policy=chosen
        )
        wrapped(torch.ones(2, 3, 5, 5, device=self.device)).sum().backward()
        self.assertEqual(dtypes, {"norm": torch.float32, "next": torch.bfloat16})
        self.assertEqual(len(wrapped.fsdp_modules(wrapped)), 11 if policy == "always" else 3)

    @conforms("wrapper_options.scaler")
    def test_disabled_scaler(self) -> None:
        scaler = self.api.ShardedGradScaler(self.device.type, enabled=False)
        model, x = self.fsdp(Summed()), torch.ones(7, 3, device=self.device)
        optimizer = UNIT_SGD(list(model.named_parameters()))
        scaler.scale(model(x).sum()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        self.assertEqual(model(x).unique().tolist(), [-1])

    @conforms("wrapper_options.selection")
    def test_reaching_the_wrapped_module(self) -> None:
        layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        names = [name for name, _ in layers.named_buffers()]
        model = self.fsdp(layers)
        self.assertIs(model[1], layers[1])
        with model.summon_full_params(model):
            self.assertEqual([name for name, _ in model.named_buffers()], names)
        self.assertEqual(float(model.clip_grad_norm_(1.0)), 0.0)
