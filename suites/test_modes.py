"""`fully_shard` with unusual inputs, modules and autograd modes, and after an exception."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

from fsdp_conformance import (
    PLAIN_SGD,
    UNIT_SGD,
    Change,
    Drive,
    FSDPTest,
    FullyShard,
    conforms,
    grid,
    in_every_setup,
    needs_api,
    needs_devices,
)
from fsdp_conformance.models import MLP, Buffered, Stack, Summed

LAYERS = partial(Stack, (8, 12, 4, 16, 20))


OTHER_GATHERS: dict[str, dict[str, Any]] = {
    "columns": {"shard_placement_fn": lambda parameter: Shard(parameter.dim() - 1)},
    "pairs": {"reshard_after_forward": 2},
}


def interrupt(*_: object) -> None:
    raise TimeoutError


class TestModes(FSDPTest):
    @grid(sync=(False, True))
    @conforms("modes.gradient-dtype")
    def test_own_gradient_dtype(self, sync: bool, trigger: bool) -> None:
        """The sum of the two microbatches, 257, does not fit bfloat16."""
        model: Any = nn.Linear(4, 4, bias=False, device=self.device, dtype=torch.bfloat16)
        dtype = torch.float32 if trigger else torch.bfloat16
        if trigger:
            model.weight.grad_dtype = dtype
        self.api.fully_shard(model, mesh=init_device_mesh(self.device.type, (self.world_size,)))
        for value in (256.0, 1.0):
            model.set_requires_gradient_sync(sync or value == 1)
            model(torch.full((4,), value, device=self.device, dtype=torch.bfloat16)).sum().backward()
        self.compare.identical(
            "the",
            {"gradient": model.weight.grad.full_tensor()},
            {"gradient": torch.full((4, 4), 257.0).to(dtype)},
        )

    @grid(cast=(False, True))
    @conforms("modes.input-cast")
    def test_inputs(self, cast: bool) -> None:
        drive = self.drive(
            Summed,
            through=FullyShard(
                {"mp_policy": self.api.MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=cast)}
            ),
        )
        self.assertEqual(drive.forward().output.dtype, torch.bfloat16 if cast else torch.float32)

    @grid(pin=(False, True))
    @conforms("modes.input-cast")
    @needs_devices(1)
    def test_pinning(self, pin: bool) -> None:
        trial = self.start(
            MLP,
            through=FullyShard({"offload_policy": self.api.CPUOffloadPolicy(pin_memory=pin)}),
            offload=True,
        )
        trial.train(2)
        self.assertEqual({p.to_local().is_pinned() for p in trial.model.parameters()}, {pin})

    @conforms("modes.ignored")
    def test_unusual_modules(self) -> None:
        """A frozen layer is ignored whole beside buffers, and a module watches its own assignments."""

        class Watchful(nn.Linear):
            def __setattr__(self, name: str, value: Any) -> None:
                super().__setattr__(name, value)

        def shard(model: Any) -> nn.Module:
            model.head.__class__ = Watchful
            self.api.register_fsdp_forward_method(model.head, "forward")  # It is no unit, so nothing happens.
            mesh = init_device_mesh(self.device.type, (self.world_size,))
            return self.api.fully_shard(model, mesh=mesh, ignored_params=set(model.stem.parameters()))

        self.start_wrapped(Buffered, shard, frozen=("stem",)).train(2)

    @conforms("modes.ignored")
    def test_what_lies_beside_ignored_parameters(self) -> None:
        """From the host: the buffers and the other parameters of an ignored one's module are managed."""
        layer = partial(nn.Linear, 3, 5)
        model = nn.Sequential(nn.Sequential(layer(), layer()), layer(), layer())
        model[1].register_buffer("count", torch.zeros(1))
        model[0].register_parameter("gain", nn.Parameter(torch.ones(4)))
        ignored = {*model.get_submodule("0.0").parameters(), *model[1].parameters(), model[2].bias}
        ignored.add(model.get_parameter("0.gain"))
        mesh = init_device_mesh(self.device.type, (self.world_size,))
        self.api.fully_shard(model, mesh=mesh, ignored_params=ignored)
        sharded = [name for name, p in model.named_parameters() if hasattr(p, "placements")]
        self.assertEqual(sharded, ["0.1.weight", "0.1.bias", "2.weight"])
        self.assertEqual(
            [model.get_buffer("1.count").device.type, model[2].bias.is_cpu], [self.device.type, True]
        )

    @grid(listed=(False, True))
    @conforms("modes.hooks")
    def test_hooks_see_whole_parameters(self, listed: bool) -> None:
        seen = []

        def watch(model: Any) -> None:
            for unit in model.layers:
                unit.register_forward_pre_hook(lambda module, *_: seen.append(type(module.weight)))
                unit.register_forward_hook(lambda module, *_: seen.append(type(module.weight)))

        through = FullyShard(lists=[("layers.0", "layers.1")] if listed else [])
        self.drive(LAYERS, through=through, prepare=watch).train(1)
        self.assertEqual(seen, [nn.Parameter] * 8)

    @grid(style=("positional", "keyword"))
    @conforms("modes.input-cast")
    @needs_devices(1)
    def test_inputs_from_the_host(self, style: str) -> None:
        class Reporting(nn.Linear):
            def forward(self, batch: Any) -> Any:
                return [(tensor.device.type, tensor.dtype) for tensor in (batch["x"], *batch["more"])]

        mesh = init_device_mesh(self.device.type, (self.world_size,))
        policy = self.api.MixedPrecisionPolicy(torch.bfloat16)
        model = self.api.fully_shard(Reporting(2, 2), mesh=mesh, mp_policy=policy)
        batch = {"x": torch.ones(2), "more": [torch.ones(2, dtype=torch.int64), torch.ones(2).half()]}
        found = model(batch) if style == "positional" else model(batch=batch)
        self.assertEqual(
            found, [(self.device.type, t) for t in (torch.bfloat16, torch.int64, torch.bfloat16)]
        )

    @conforms("modes.autograd")
    def test_inference_mode(self) -> None:
        trial = self.start(MLP, through=FullyShard())
        for _ in range(2):
            with torch.inference_mode():
                trial.evaluate()
            trial.train(1)

    def infer(self, trains: bool, **keywords: Any) -> None:
        """The unsharded parameters are made in the first pass: in inference mode, unless it `trains`."""
        trial = self.start(LAYERS, through=FullyShard(keywords))
        for _ in range(2):
            trial.train(1 if trains else 0)
            with torch.inference_mode():
                trial.evaluate()

    @grid(trains=(False, True))
    @conforms("modes.autograd")
    @in_every_setup()
    def test_inference(self, trains: bool) -> None:
        self.infer(trains)

    @grid(option=OTHER_GATHERS, trains=(False, True), world_size=(4,))
    @conforms("modes.autograd")
    def test_inference_with(self, option: str, trains: bool) -> None:
        self.infer(trains, **OTHER_GATHERS[option])

    @grid(way=("dual", "jvp"))
    @conforms("modes.autograd")
    @needs_api("FSDPModule.reset_iter_state")  # Both came with torch 2.13.
    def test_forward_mode(self, way: str) -> None:
        def train_on_tangent(model: Any, x: Tensor) -> None:
            if way == "jvp":
                tangent = torch.func.jvp(model, (x,), (x.cos(),))[1]
            else:
                with forward_ad.dual_level():
                    output, tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))
                    tangent = tangent + output
            tangent.square().mean().backward()

        trial = self.start(MLP, through=FullyShard(), optimizer=PLAIN_SGD)
        trial.accumulate_by(train_on_tangent)
        trial.step()
        trial.train(1)

    @grid(where=("forward", "backward"))
    @conforms("modes.autograd")
    @needs_api("FSDPModule.reset_iter_state")
    def test_reset_after_an_exception(self, where: str) -> None:
        trial = self.start(MLP, through=FullyShard())
        layer = trial.model.blocks[1].down
        hook = (
            layer.register_forward_hook(interrupt)
            if where == "forward"
            else layer.register_full_backward_pre_hook(interrupt)
        )
        with suppress(TimeoutError):
            trial.model(torch.ones(1, 7, device=self.device)).sum().backward()
        hook.remove()
        trial.model.reset_iter_state()
        self.assertTrue(all(hasattr(parameter, "placements") for parameter in trial.model.parameters()))
        trial.zero_grad()
        trial.train(2)

    @grid([{"reshard": True}, {"reshard": 2}, {"reshard": True, "replicas": 2}], world_size=(4,))
    @conforms("modes.autograd")
    @needs_api("FSDPModule.reset_iter_state")
    @needs_devices(1)
    def test_timing_of_a_reset(self, reshard: int, replicas: int | None = None) -> None:
        def scenario(drive: Drive) -> None:
            drive.preload(5)
            layers = drive.model.layers
            layers[1].set_modules_to_forward_prefetch([layers[2]])
            for register in (layers[1].register_forward_pre_hook, layers[1].register_full_backward_pre_hook):
                drive.train(1)
                with register(interrupt), suppress(TimeoutError):
                    drive.accumulate()
                drive.model.reset_iter_state()
                drive.step()
            drive.train(1)

        through = FullyShard({"reshard_after_forward": reshard})
        self.check_timing_independence(LAYERS, scenario, through=through, replicas=replicas)

    @grid(pending=("nothing", "gradient_sync", "all_reduce"), world_size=(4,))
    @conforms("modes.reset-gradients")
    @needs_api(Change.RESET_DROPS_GRADIENTS)
    def test_reset_drops_gradients(self, pending: str) -> None:
        drive = self.drive(Summed, through=FullyShard(), replicas=2, optimizer=UNIT_SGD)
        require = getattr(drive.model, f"set_requires_{pending}", bool)
        drive.accumulate(last=False, weight=2.0)
        require(False)
        drive.accumulate(last=False, weight=4.0)
        require(True)
        drive.model.reset_iter_state()
        drive.train(1)
        drive.check_all_weights_equal(-1)
