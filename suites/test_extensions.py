"""Parameters of other kinds: tensor subclasses that shape their own gather, and quantized weights."""

import math
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.utils._pytree import tree_map_only

from fsdp_conformance import (
    Change,
    Drive,
    Feature,
    FSDPTest,
    Placement,
    Precision,
    conforms,
    fake_world,
    for_pytorchs_engines,
    grid,
    needs_api,
    needs_devices,
    needs_features,
    torch_has,
)
from fsdp_conformance.models import Stack

#: The operators after which a tensor is still a parameter's data.
_STRUCTURAL = {
    "detach",
    "alias",
    "clone",
    "_to_copy",
    "empty_like",
    "new_zeros",
    "slice",
    "split",
    "view",
    "_pin_memory",
}


class Boxed(Tensor):
    """Holds a plain tensor, and behaves like it."""

    inner: Tensor  # type: ignore[assignment]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, inner: Tensor) -> "Boxed":  # type: ignore[no-untyped-def]
        return Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner: Tensor) -> None:
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain_args, plain_kwargs = tree_map_only(Boxed, lambda boxed: boxed.inner, (args, kwargs or {}))
        result = operator(*plain_args, **plain_kwargs)
        name = operator.overloadpacket.__name__
        if name.endswith("_") and result is not None:
            return args[0]
        return tree_map_only(Tensor, cls, result) if name in _STRUCTURAL else result

    def __tensor_flatten__(self) -> Any:
        return ["inner"], None

    @classmethod
    def __tensor_unflatten__(cls, tensors: dict[str, Tensor], *_: Any) -> "Boxed":
        return cls(tensors["inner"])


class Widened(Boxed):
    """Travels as two float64 halves that differ, so that each must arrive in its own place."""

    def fsdp_pre_all_gather(self, mesh: Any) -> Any:
        wide = self.inner.double()
        return (wide * 3, wide * -2), "metadata"

    def fsdp_post_all_gather(
        self, outputs: Any, metadata: Any, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        whole = {"metadata": outputs[0] + outputs[1]}[metadata].to(dtype)
        if out is None:
            return whole, (whole,)
        out.data.copy_(whole.flatten()[: out.numel()].view(out.shape))
        return None


class Padded(Widened):
    """With the longer signature, which lets it pad an uneven shard."""

    def fsdp_pre_all_gather(self, mesh: Any, size: Any, stride: Any, module: nn.Module, policy: Any) -> Any:  # type: ignore[override]
        rows = math.ceil(module.out_features / mesh.size())  # type: ignore[operator]
        wide = self.inner.new_zeros(rows, stride[0], dtype=torch.float64)
        wide[: len(self.inner), : size[1]] = self.inner.to(policy.param_dtype)
        return (wide * 3, wide * -2), "metadata"


class Unpadded(Widened):
    def fsdp_pre_all_gather(self, mesh: Any, size: Any, stride: Any, module: nn.Module, policy: Any) -> Any:  # type: ignore[override]
        return (self.inner[:0], self.inner[:0]), "metadata"


class HalfPadded(Padded):
    def fsdp_pre_all_gather(self, mesh: Any, size: Any, stride: Any, module: nn.Module, policy: Any) -> Any:  # type: ignore[override]
        return (self.inner.new_zeros(1, size[1]), self.inner[:0]), "metadata"


class Telling(Widened):
    """Notes what each call is given. The metadata is the number of the call."""

    calls: ClassVar[list[tuple[Any, ...]]] = []

    def fsdp_pre_all_gather(self, mesh: Any, size: Any, stride: Any, module: nn.Module, policy: Any) -> Any:  # type: ignore[override]
        self.calls.append((mesh.mesh.tolist(), tuple(size), tuple(stride), module, policy.param_dtype))
        return super().fsdp_pre_all_gather(mesh)[0], len(self.calls)

    def fsdp_post_all_gather(
        self, outputs: Any, metadata: Any, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        is_fresh = metadata == len(self.calls)
        self.calls.append(([tuple(output.shape) for output in outputs], is_fresh, dtype, out is None))
        return super().fsdp_post_all_gather(outputs, "metadata", dtype, out=out)


class PaddedColumns(Widened):
    def fsdp_pre_all_gather(self, mesh: Any, size: Any, stride: Any, module: nn.Module, policy: Any) -> Any:  # type: ignore[override]
        padded = self.inner.new_zeros(size[0], math.ceil(size[1] / mesh.size()))
        padded[:, : self.inner.shape[1]] = self.inner
        return (padded,), size

    def fsdp_post_all_gather(self, outputs: Any, size: Any, dtype: torch.dtype, *, out: Any = None) -> Any:  # type: ignore[override]
        whole = outputs[0].view(size[0], -1)[:, : size[1]].double()
        return super().fsdp_post_all_gather((whole.contiguous(), 0), "metadata", dtype, out=out)


class Transposed(Widened):
    """Travels transposed and divided by a scalar that differs between ranks."""

    record: ClassVar[Any]

    def fsdp_pre_all_gather(self, mesh: Any, size: Any, stride: Any, module: nn.Module, policy: Any) -> Any:  # type: ignore[override]
        scale = self.inner.new_full((), 2.0 ** mesh.get_local_rank(), dtype=torch.float64)
        padded = self.inner.new_zeros(size[1], math.ceil(size[0] / mesh.size()))
        padded[:, : len(self.inner)] = self.inner.T / scale
        return (self.record(padded, dim=-1), self.record(scale, dim=0)), "metadata"

    def fsdp_post_all_gather(
        self, outputs: Any, metadata: Any, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        columns, scales = outputs
        whole = (columns.unflatten(1, (len(scales), -1)) * scales[:, None]).flatten(1).T
        return super().fsdp_post_all_gather((whole.contiguous(), 0), metadata, dtype, out=out)


class Releasing(Widened):
    def fsdp_should_release_all_gather_outputs_after_post_all_gather(self) -> bool:
        return True


class OneSided(Boxed):
    fsdp_pre_all_gather = Widened.fsdp_pre_all_gather


class Quantized(nn.Linear):
    """Notes the frozen `codes` that it is shown."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(5, 7)
        self.codes = nn.Parameter(torch.arange(35).view(7, 5).to(dtype), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        self.shown = self.codes.clone()
        return super().forward(x)


class TestExtensions(FSDPTest):
    def shard(self, kind: type[Boxed], model: Any, mesh: Any = None, **keywords: Any) -> nn.Module:
        mesh = init_device_mesh(self.device.type, (self.world_size,)) if mesh is None else mesh
        for layer in model.layers:
            layer.weight = nn.Parameter(kind(layer.weight.detach()))
            self.api.fully_shard(layer, mesh=mesh, **keywords)
        return self.api.fully_shard(model, mesh=mesh, **keywords)

    @grid(
        [
            {"kind": Widened},
            {"kind": Widened, "by_columns": True},
            {"kind": Padded, "world_size": 3},
            {"kind": Padded, "dtype": torch.bfloat16},
        ]
    )
    @conforms("extensions.protocol")
    def test_trains(
        self, kind: type[Boxed], by_columns: bool = False, dtype: torch.dtype | None = None
    ) -> None:
        keywords = {
            "mp_policy": self.api.MixedPrecisionPolicy(dtype),
            "shard_placement_fn": lambda p: Shard(p.dim() - 1) if by_columns else None,
        }
        trial = self.start_wrapped(Stack, partial(self.shard, kind, **keywords), precision=Precision(dtype))
        trial.train(3)
        with self.collectives() as seen:
            trial.evaluate()
        self.assertGreaterEqual(sum(c.nbytes for c in seen if c.kind == "all_gather"), 2 * 2 * 64 * 8)

    @grid([{"world_size": 1}, {"replicas": 2}, {"replicas": 2, "world_size": 4}, {"reshard": False}])
    @conforms("extensions.protocol")
    def test_trains_with(self, replicas: int = 1, reshard: bool = True) -> None:
        shape = (replicas, self.world_size // replicas)
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("copies", "shards"))
        shard = partial(self.shard, Widened, mesh=mesh, reshard_after_forward=reshard)
        self.start_wrapped(Stack, shard).train(2, syncs=(True, True))

    @grid(low=(False, True), world_size=(4,))
    @conforms("extensions.protocol")
    def test_arguments(self, low: bool) -> None:
        mesh = init_device_mesh(self.device.type, (2, 2), mesh_dim_names=("copies", "shards"))
        layer, dtype = nn.Linear(3, 6, bias=False).to(self.device), torch.bfloat16 if low else None
        layer.weight = nn.Parameter(Telling(layer.weight.detach()))
        self.addCleanup(Telling.calls.clear)
        self.api.fully_shard(layer, mesh=mesh, mp_policy=self.api.MixedPrecisionPolicy(dtype))
        for _ in range(2):
            layer(torch.ones(1, 3, device=self.device)).sum().backward()
        before = (mesh["shards"].mesh.tolist(), (6, 3), (3, 1), layer, dtype)
        after = [([(6, 3)] * 2, True, dtype or torch.float32, is_first) for is_first in (True, False)]
        self.assertEqual(Telling.calls, [before, after[0], before, after[1]])

    @conforms("extensions.protocol")
    @needs_devices(1)
    def test_what_was_gathered_is_freed(self) -> None:
        """An engine may keep two gather buffers. A tensor for each of 16 layers is at least twice that."""
        meter, unit = self.memory_meter(), 64 * 64 * 16
        model = self.shard(Widened, Stack((64,) * 17, bias=False).to(self.device))
        before = meter.on_device()
        for _ in range(2):
            with torch.no_grad():
                model(torch.ones(1, 64, device=self.device))
        meter.check("held after two forwards", meter.on_device() - before, 2 * unit, above=before)

    @conforms("extensions.protocol")
    @needs_devices(1)
    def test_from_the_host_and_offloaded(self) -> None:
        shard = partial(self.shard, Widened, offload_policy=self.api.CPUOffloadPolicy(pin_memory=False))
        drive = self.start_wrapped(Stack, shard, placement=Placement.HOST)
        for _ in range(2):
            drive.accumulate()
            drive.step()

    @conforms("extensions.protocol")
    @needs_devices(1)
    def test_moved_from_the_host(self) -> None:
        """Assigning to a subclass's `data` would leave the tensor inside it behind."""
        self.start_wrapped(Stack, partial(self.shard, Widened), placement=Placement.HOST).train(2)

    @conforms("extensions.protocol")
    @for_pytorchs_engines()
    def test_added_after_sharding(self) -> None:
        def shard(model: Any) -> nn.Module:
            for layer in self.shard(Boxed, model).layers:  # type: ignore[union-attr]
                layer.weight._local_tensor.__class__ = Widened
            return model

        self.start_wrapped(Stack, shard).train(2)

    @conforms("extensions.protocol")
    @needs_devices(1)
    def test_timing(self) -> None:
        def train(drive: Drive) -> None:
            drive.preload(3)
            drive.train(3)

        self.check_timing_independence(Stack, train, wrap=partial(self.shard, Padded))

    @grid(world_size=(1, 2, 3))
    @conforms("extensions.records")
    @needs_api("AllGatherInput")
    def test_records(self) -> None:
        Transposed.record = self.api.AllGatherInput
        self.start_wrapped(partial(Stack, (5, 8, 6)), partial(self.shard, Transposed)).train(3)

    @grid(world_size=(3,))
    @conforms("uneven.any-dimension")
    @needs_api(Change.UNEVEN_ANY_DIMENSION)
    def test_uneven_columns(self) -> None:
        shard = partial(self.shard, PaddedColumns, shard_placement_fn=lambda p: Shard(p.dim() - 1))
        self.start_wrapped(Stack, shard).train(3)

    @conforms("extensions.early-release")
    @needs_api(Change.EARLY_RELEASE)
    @needs_devices(1)
    def test_early_release(self) -> None:
        """What travels is four times as large as what is computed with."""
        self.start_wrapped(Stack, partial(self.shard, Releasing)).train(2)
        meter, unit = self.memory_meter(), 64 * 64 * 4
        model = self.shard(
            Releasing, Stack((64,) * 5, bias=False).to(self.device), reshard_after_forward=False
        )
        before = meter.on_device()
        _output = model(torch.ones(1, 64, device=self.device))
        meter.check("held after a forward", meter.on_device() - before, 6 * unit, above=before)

    @grid(kind=(OneSided, Unpadded, HalfPadded))
    @conforms("extensions.misuse")
    @needs_features(Feature.FAKE_WORLD)
    @fake_world()
    def test_misuse(self, kind: type[Boxed]) -> None:
        """On the last rank alone: only one with a short shard can tell."""
        model = Stack((8, 1)).to(self.device)
        is_value_error = kind is not OneSided and torch_has(Change.UNPADDED_IS_VALUE_ERROR)
        with self.assertRaises(ValueError if is_value_error else AssertionError):
            self.shard(kind, model)(torch.ones(1, 8, device=self.device))

    @grid(dtype=(torch.int8, torch.int64, torch.float8_e4m3fn), low=(False, True), world_size=(3,))
    @conforms("extensions.mixed-dtypes")
    def test_frozen_codes(self, dtype: torch.dtype, low: bool) -> None:
        layer, mesh = Quantized(dtype).to(self.device), init_device_mesh(self.device.type, (self.world_size,))
        # A policy casts every floating-point parameter, and no other.
        codes = layer.codes.detach().to(
            torch.bfloat16 if low and dtype.is_floating_point else dtype, copy=True
        )
        self.api.fully_shard(
            layer, mesh=mesh, mp_policy=self.api.MixedPrecisionPolicy(torch.bfloat16 if low else None)
        )
        layer(torch.full((1, 5), 3.0 * self.rank, device=self.device)).sum().backward()
        gradient: Any = layer.weight.grad
        found = {"codes": layer.shown, "gradient": gradient.full_tensor()}
        self.compare.identical("the", found, {"codes": codes, "gradient": torch.full((7, 5), 3.0)})
