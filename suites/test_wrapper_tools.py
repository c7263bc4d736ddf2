"""FSDP1 together with PyTorch's other tools: its optimizer wrappers, debug levels and tensor subclasses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

from fsdp_conformance import (
    ADAMW,
    PLAIN_SGD,
    Clip,
    Drive,
    FSDPTest,
    Precision,
    Wrapper,
    conforms,
    for_pytorchs_engines,
    grid,
    needs_devices,
)
from fsdp_conformance.models import MLP, Block, Buffered, Stack

BOTH = (False, True)
ORIGINAL = Wrapper({"use_orig_params": True})
SETUPS: dict[str, dict[str, Any]] = {
    "plain": {},
    "offload": {"offload": True},
    "bfloat16": {"precision": Precision(torch.bfloat16)},
    "no_reshard": {"reshard_after_forward": False},
}
adam = partial(torch.optim.Adam, lr=0.02, eps=0.25)


class Adaptive(torch.optim.Adam):
    """It keeps a value for the whole model beside the parameters' states, as Prodigy and MADGRAD do."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        state: Any = self.state
        steps = state.pop("steps", 0) + 1
        self.param_groups[0]["lr"] = 0.02 / steps
        super().step()
        state["steps"] = steps


class Counting(torch.optim.SGD):
    """Its state has no tensor like the parameter: only a count, and an entry that it never fills."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            state = self.state[parameter]
            state.update(step=state.get("step", torch.zeros(())) + 1, momentum_buffer=None)
            parameter.grad /= float(state["step"])
        super().step()


#: name -> an optimizer for a wrapped MLP
OPTIMIZERS: dict[str, Callable[[Any], Any]] = {
    "one_unit": lambda model: adam(model.blocks[1].parameters()),
    "no_state": lambda model: torch.optim.SGD(model.parameters(), 0.1),
    "shared_state": lambda model: Adaptive(model.parameters(), eps=0.25),
    "scalar_state": lambda model: torch.optim.NAdam(model.parameters(), 0.02, eps=0.25),
    "only_scalars": lambda model: Counting(model.parameters(), 0.1),
    "reversed": lambda model: adam([{"params": [p]} for p in reversed(list(model.parameters()))]),
}


def step(drive: Drive, optimizer: Any) -> None:
    drive.accumulate()
    optimizer.step()
    drive.zero_grad()


class TestWrapperTools(FSDPTest):
    def resume(self, make: Callable[[Any], Any], transfer: Callable[..., object], **setup: Any) -> None:
        source, target = self.drive(MLP, **setup), self.drive(MLP, **setup)
        saver, loader = make(source.sharded.module), make(target.sharded.module)
        step(source, saver)
        target.sharded.load_full_state(source.state())
        transfer(source.sharded.module, saver, target.sharded.module, loader)
        target.clock = source.clock
        step(source, saver)
        step(target, loader)
        self.compare.identical("resumed run's", target.state(), source.state())

    @grid(optimizer=OPTIMIZERS, kind=("FULL", "SHARDED"), orig=BOTH, world_size=(3,))
    @conforms("wrapper_tools.optimizers")
    def test_optimizer_resumes(self, optimizer: str, kind: str, orig: bool) -> None:
        fsdp = self.api.FullyShardedDataParallel

        def transfer(source: nn.Module, saver: Any, target: nn.Module, loader: Any) -> None:
            for module in (source, target):
                fsdp.set_state_dict_type(module, self.api.StateDictType[f"{kind}_STATE_DICT"])
            state = fsdp.optim_state_dict(source, saver)
            fsdp.optim_state_dict_to_load(target, loader, state, load_directly=True)

        self.resume(OPTIMIZERS[optimizer], transfer, through=Wrapper({"use_orig_params": orig}))

    @grid(where=("outside", "inside"), full=BOTH)
    @conforms("wrapper_tools.optimizers")
    @for_pytorchs_engines()
    def test_helpers_and_the_compilers_wrapper(self, where: str, full: bool) -> None:
        """Its name is in every key. Nothing is traced."""
        options = helpers.StateDictOptions(full_state_dict=full)

        def wrap_head(model: Any) -> None:
            model.head = torch.compile(model.head, backend="eager")

        def transfer(source: Any, saver: Any, target: Any, loader: Any) -> None:
            if where == "outside":
                source, target = (torch.compile(module, backend="eager") for module in (source, target))
            weights, state = helpers.get_state_dict(source, saver, options=options)
            self.assertEqual([set(weights), set(state["state"])], [set(MLP().state_dict())] * 2)
            helpers.set_state_dict(
                target, loader, model_state_dict=weights, optim_state_dict=state, options=options
            )

        prepare = {"prepare": wrap_head} if where == "inside" else {}
        with torch.compiler.set_stance("force_eager"):
            self.resume(lambda model: adam(model.parameters()), transfer, through=ORIGINAL, **prepare)

    @grid(way=("helpers", "wrapper"), orig=BOTH, world_size=(4,))
    @conforms("wrapper_tools.optimizers")
    @for_pytorchs_engines()
    def test_optimizer_resumes_within_a_group(self, way: str, orig: bool) -> None:
        fsdp = self.api.FullyShardedDataParallel

        def transfer(source: Any, saver: Any, target: Any, loader: Any) -> None:
            if way == "helpers":
                helpers.set_optimizer_state_dict(
                    target, loader, helpers.get_optimizer_state_dict(source, saver)
                )
            else:
                state = fsdp.optim_state_dict(source, saver, group=source.process_group)
                fsdp.optim_state_dict_to_load(target, loader, state, False, True, target.process_group)

        setup = {"through": Wrapper({"use_orig_params": orig}), "groups": ((0, 2), (1, 3))}
        self.resume(lambda model: adam(model.parameters()), transfer, **setup)

    @grid([*({"name": name} for name in SETUPS), {"name": "plain", "world_size": 1}])
    @conforms("wrapper_tools.optimizers")
    @for_pytorchs_engines()
    def test_optimizer_applied_in_backward(self, name: str) -> None:
        from torch.distributed.optim import _apply_optimizer_in_backward  # Importing it gives warnings.

        usual, drive = (self.drive(MLP, through=ORIGINAL, **SETUPS[name]) for _ in range(2))
        parameters = drive.sharded.module.parameters()
        _apply_optimizer_in_backward(torch.optim.SGD, parameters, {"lr": 0.1}, register_hook=False)
        optimizer = torch.optim.SGD(usual.sharded.module.parameters(), lr=0.1)
        for _ in range(3):
            step(usual, optimizer)
            drive.accumulate()
        self.compare.identical("weight", drive.state(), usual.state())

    @grid(level=("INFO", "DETAIL"), orig=BOTH)
    @conforms("wrapper_tools.same-result")
    @for_pytorchs_engines()
    def test_debug_level(self, level: str, orig: bool) -> None:
        self.addCleanup(dist.set_debug_level, dist.get_debug_level())
        dist.set_debug_level(getattr(dist.DebugLevel, level))
        trial = self.start(
            Buffered, through=Wrapper({"use_orig_params": orig}), optimizer=ADAMW, clip=Clip(0.25)
        )
        trial.train(1, syncs=(False, True))
        trial.evaluate()
        trial.sharded.load_full_optimizer_state(trial.sharded.full_optimizer_state())
        trial.load(trial.state())
        trial.train(1)

    @conforms("wrapper_tools.same-result")
    @for_pytorchs_engines()
    def test_only_the_highest_debug_level_adds_collectives(self) -> None:
        self.addCleanup(dist.set_debug_level, dist.get_debug_level())
        counts = []
        for level in (dist.DebugLevel.OFF, dist.DebugLevel.INFO, dist.DebugLevel.DETAIL):
            dist.set_debug_level(level)
            drive = self.drive(MLP, through=ORIGINAL)
            with self.collectives() as seen:
                drive.accumulate()
            counts.append(len(seen))
        self.assertTrue(counts[0] == counts[1] < counts[2], f"collectives in a first step: {counts}")

    @grid(strategy=("FULL_SHARD", "NO_SHARD"), orig=BOTH, sync=BOTH)
    @conforms("wrapper_tools.same-result")
    def test_low_precision_gradients_accumulate(self, strategy: str, orig: bool, sync: bool) -> None:
        policy = self.api.MixedPrecision(torch.bfloat16, keep_low_precision_grads=True)
        model = self.api.FullyShardedDataParallel(
            nn.Linear(4, 2, bias=False),
            mixed_precision=policy,
            sharding_strategy=self.api.ShardingStrategy[strategy],
            use_orig_params=orig,
            device_id=self.device,
        )
        x = torch.full((4,), 1.0 + 2 * self.rank, device=self.device)
        with torch.enable_grad() if sync else model.no_sync():
            model(x).sum().backward()
        model(x).sum().backward()
        found = {(p.grad.dtype, value) for p in model.parameters() for value in p.grad.flatten().tolist()}
        self.assertEqual(found, {(torch.bfloat16, 4.0)})

    @grid(kind=("SHARDED", "LOCAL"), world_size=(3,))
    @conforms("wrapper_tools.same-result")
    def test_rank_with_no_element_of_a_unit(self, kind: str) -> None:
        model, flat = partial(Stack, (1, 1, 2), bias=False), Wrapper({"use_orig_params": False})
        source, target = (self.drive(model, through=flat, variant=variant) for variant in range(2))
        for drive in (source, target):
            module: Any = drive.sharded.module
            module.set_state_dict_type(module, self.api.StateDictType[f"{kind}_STATE_DICT"])
        target.sharded.module.load_state_dict(source.sharded.module.state_dict())
        self.compare.identical("loaded", target.state(), source.state())

    @conforms("wrapper_tools.same-result")
    @for_pytorchs_engines()
    def test_one_policy_or_another(self) -> None:
        def wrap(model: Any) -> nn.Module:
            by_identity = partial(self.api.lambda_auto_wrap_policy, lambda_fn=lambda m: m is model.head)
            policy = partial(self.api._or_policy, policies=[self.api.ModuleWrapPolicy({Block}), by_identity])
            return self.api.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=self.device)

        trial = self.start_wrapped(MLP, wrap, optimizer=PLAIN_SGD)
        self.assertEqual(len(self.api.FullyShardedDataParallel.fsdp_modules(trial.sharded.module)), 5)
        trial.train(1)

    @conforms("wrapper_tools.same-result")
    @needs_devices(1)
    @for_pytorchs_engines()
    def test_broadcast_reaches_a_dtensor_buffer(self) -> None:
        mesh, model = init_device_mesh(self.device.type, (self.world_size,)), Block().to(self.device)
        own = torch.full((3,), 1.0 + self.rank, device=self.device)
        model.register_buffer("table", DTensor.from_local(own, mesh, [Replicate()]))
        self.api.FullyShardedDataParallel(model, sync_module_states=True, device_id=self.device)
        self.assertEqual(own.tolist(), [1.0] * 3)

    @conforms("wrapper_tools.same-result")
    @for_pytorchs_engines()
    def test_scaler_on_the_host(self) -> None:
        """A run on the CPU has kernels of the scaler's own."""
        scaler = self.api.ShardedGradScaler(
            "cpu", init_scale=8.0, growth_interval=2, process_group=dist.new_group(backend="gloo")
        )
        weight = nn.Parameter(torch.zeros(3))
        optimizer, scales = torch.optim.SGD([weight], lr=1.0), []
        for overflows in (False, False, True, False, False):
            scaler.scale(weight.sum() * (torch.inf if overflows and self.rank == 1 else 1.0)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        self.assertEqual([scales, weight.tolist()], [[8, 16, 8, 8, 16], [-4.0] * 3])
