"""The DTensors that `fully_shard` makes, and what PyTorch's own tools do with them."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from fsdp_conformance import (
    ADAMW,
    Change,
    Checkpoint,
    Clip,
    Format,
    FSDPTest,
    FullyShard,
    PerRank,
    Placement,
    Precision,
    conforms,
    grid,
    needs_api,
    needs_devices,
    recipe,
)
from fsdp_conformance.models import MLP, Spiked, Stack, TensorParallel

MESHES: dict[str, dict[str, int]] = {
    "flat": {},
    "hybrid": {"replicas": 2},
    "tensor_parallel": {"tensor_parallel": 2},
}
#: name -> the keywords of `DataParallelMeshDims`, for a mesh with the dimensions a and b
MESH_DIMS: dict[str, dict[str, Any]] = {
    "shard_both": {"shard": ("a", "b")},
    "hybrid": {"shard": "b", "replicate": "a"},
    "replicate_only": {"replicate": ("a", "b")},
    "beside_tensor_parallel": {"shard": "a"},
}
OPTIMIZERS = {
    "foreach": recipe(torch.optim.AdamW, lr=0.02, eps=0.25, foreach=True),
    "fused": recipe(torch.optim.AdamW, lr=0.02, eps=0.25, fused=True),
}


def even_stack() -> Stack:
    return Stack((8, 12, 4, 16))


class Weighted(nn.Module):
    """Each rank's gradient is exactly its input."""

    def __init__(self, grad_placements: Any = None) -> None:
        super().__init__()
        self.grad_placements = grad_placements
        self.weight: Any = nn.Parameter(torch.arange(24.0).view(8, 3))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight.to_local(grad_placements=self.grad_placements) * x


class TestDTensors(FSDPTest):
    world_size = 4

    def check_distribution(self, tensor: Any, whole: Tensor, ranks: list[Any], placements: Any) -> None:
        self.assertIsInstance(tensor, DTensor)
        found = [tensor.device_mesh.mesh.tolist(), [getattr(p, "dim", None) for p in tensor.placements]]
        self.assertEqual(found, [ranks, placements])
        self.compare.identical("whole", {"tensor": tensor.detach().full_tensor()}, {"tensor": whole})

    @grid(mesh=MESHES)
    @conforms("dtensors.placements")
    def test_placements(self, mesh: str) -> None:
        trial = self.start(TensorParallel, through=FullyShard(), **MESHES[mesh])
        trial.accumulate()
        ranks = [0, 1, 2, 3] if mesh == "flat" else [[0, 1], [2, 3]]
        for name, split_dim in (("blocks.0.up.weight", 0), ("blocks.1.down.weight", 1)):
            dims = {"flat": [0], "hybrid": [None, 0], "tensor_parallel": [0, split_dim]}[mesh]
            parameter = trial.model.get_parameter(name)
            self.check_distribution(parameter, trial.origin[name], ranks, dims)
            self.check_distribution(trial.model.state_dict()[name], trial.origin[name], ranks, dims)
            self.check_distribution(parameter.grad, trial.gradients()[name], ranks, dims)
        trial.check_gradients()

    @grid(placement=(Placement.DEVICE, Placement.META), offload=(False, True), world_size=(3,))
    @conforms("dtensors.live-state")
    def test_kept_state_follows_training(self, placement: Placement, offload: bool) -> None:
        trial = self.start(MLP, through=FullyShard(), placement=placement, offload=offload)
        kept = [trial.model.state_dict()]
        for _ in range(2):
            trial.train(1)
            kept.append(trial.model.state_dict())
        *earlier, now = ({name: entry.to_local().cpu() for name, entry in state.items()} for state in kept)
        for state in earlier:
            self.compare.identical("in an earlier state dict,", state, now)

    @grid([{"dim": 1, "mesh": "flat"}, {"dim": -1, "mesh": "hybrid"}], dtype=(torch.float32, torch.bfloat16))
    @conforms("dtensors.other-dimension")
    def test_other_dimension(self, dim: int, mesh: str, dtype: torch.dtype) -> None:
        by_columns = FullyShard({"shard_placement_fn": lambda p: Shard(dim) if p.dim() == 2 else None})
        precision = Precision(None if dtype == torch.float32 else dtype)
        trial = self.start(even_stack, through=by_columns, precision=precision, **MESHES[mesh])
        count = trial.layout.mesh.shape[-1]
        own = trial.origin["layers.0.weight"].chunk(count, 1)[self.rank % count]
        self.compare.identical(
            "shard of", {"weight": trial.model.layers[0].weight.to_local()}, {"weight": own}
        )
        trial.train(2, syncs=(False, True))

    @conforms("dtensors.own-mesh")
    @needs_api("ShardPlacementResult")
    def test_parameters_on_their_own_mesh(self) -> None:
        mesh = init_device_mesh(self.device.type, (2, 2), mesh_dim_names=("copies", "experts"))
        own = self.api.HSDPMeshInfo(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)

        def place(parameter: nn.Parameter) -> Any:
            return self.api.ShardPlacementResult(Shard(1), own) if parameter.dim() == 2 else None

        trial = self.start(even_stack, through=FullyShard({"shard_placement_fn": place}))
        for name, ranks, dims in (("weight", [[0, 1], [2, 3]], [None, 1]), ("bias", [0, 1, 2, 3], [0])):
            self.check_distribution(
                trial.model.layers[1].get_parameter(name), trial.origin[f"layers.1.{name}"], ranks, dims
            )
        trial.train(3, syncs=(True, True))

    @grid(dims=MESH_DIMS)
    @conforms("dtensors.mesh-dims")
    @needs_api("DataParallelMeshDims")
    def test_named_dimensions(self, dims: str) -> None:
        mesh = init_device_mesh(self.device.type, (2, 2), mesh_dim_names=("a", "b"))
        model, split = Weighted(), dims == "beside_tensor_parallel"
        whole = model.weight.detach().clone()
        model.weight = nn.Parameter(
            distribute_tensor(whole, mesh, [Replicate(), Shard(0) if split else Replicate()])
        )
        mesh = model.weight.device_mesh  # DTensor's caches may have put an equal one there.
        self.api.fully_shard(model, mesh=mesh, dp_mesh_dims=self.api.DataParallelMeshDims(**MESH_DIMS[dims]))
        model(torch.full((), 2.0**self.rank, device=self.device)).sum().backward()
        means = torch.tensor([2.5, 5.0] if split else [3.75, 3.75]).repeat_interleave(4)
        rows = {"hybrid": 4, "replicate_only": 8}.get(dims, 2)
        found = {
            "weight": model.weight.full_tensor(),
            "gradient": model.weight.grad.full_tensor(),
            "shard": model.weight.to_local() * 0,
        }
        due = {"weight": whole, "gradient": means[:, None].expand(8, 3), "shard": torch.zeros(rows, 3)}
        self.compare.identical("the", found, due)

    @grid(names=("ab", "ba"))
    @conforms("dtensors.mesh-dims")
    @needs_api("DataParallelMeshDims")
    def test_one_named_dimension_keeps_the_mesh(self, names: str) -> None:
        mesh = init_device_mesh(self.device.type, (2, 2), mesh_dim_names=tuple(names))
        model = Weighted()
        whole = model.weight.detach().clone()
        model.weight = nn.Parameter(distribute_tensor(whole, mesh, [Replicate()] * 2))
        dims = self.api.DataParallelMeshDims(**MESH_DIMS["hybrid"])
        self.api.fully_shard(model, mesh=model.weight.device_mesh, dp_mesh_dims=dims)
        self.check_distribution(
            model.weight, whole, [[0, 1], [2, 3]], [0 if n == "b" else None for n in names]
        )

    @conforms("dtensors.placements")
    def test_partial_gradients_beside_tensor_parallel(self) -> None:
        """As a norm's are under sequence parallelism."""
        mesh = init_device_mesh(self.device.type, (2, 2), mesh_dim_names=("data", "tensor"))
        model = Weighted(grad_placements=[Partial()])
        model.weight = nn.Parameter(distribute_tensor(model.weight.detach(), mesh["tensor"], [Replicate()]))
        self.api.fully_shard(model, mesh=mesh["data"])
        model(torch.full((), 2.0**self.rank, device=self.device)).sum().backward()
        self.compare.identical(
            "the", {"gradient": model.weight.grad.full_tensor()}, {"gradient": torch.full((8, 3), 7.5)}
        )

    @conforms("dtensors.mesh-dims")
    @needs_api("DataParallelMeshDims")
    def test_partial_gradients_on_four_dimensions(self) -> None:
        """The sum over tensor-parallel ranks is DTensor's, and the mean over data-parallel ones is FSDP's."""
        mesh = init_device_mesh(self.device.type, (1, 2, 1, 2), mesh_dim_names=("copies", "a", "b", "tensor"))
        model = Weighted(grad_placements=[Partial()] * 4)
        model.weight = nn.Parameter(distribute_tensor(model.weight.detach(), mesh, [Replicate()] * 4))
        dims = self.api.DataParallelMeshDims(shard=("a", "b"), replicate="copies")
        policy = self.api.MixedPrecisionPolicy(torch.bfloat16)
        self.api.fully_shard(model, mesh=model.weight.device_mesh, dp_mesh_dims=dims, mp_policy=policy)
        model(torch.full((), 2.0**self.rank, device=self.device)).sum().backward()
        self.compare.identical(
            "the", {"gradient": model.weight.grad.full_tensor()}, {"gradient": torch.full((8, 3), 7.5)}
        )

    @grid(split=(0, 1), order=("abt", "tab"), names=("shard_both", "hybrid"))
    @conforms("dtensors.mesh-dims")
    @needs_api("DataParallelMeshDims")
    def test_split_over_a_further_dimension(self, split: int, order: str, names: str) -> None:
        shape = tuple(1 if name == "a" else 2 for name in order)
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=tuple(order))
        model, whole = Weighted(), torch.arange(32.0).view(8, 4)
        placements = [Shard(split) if name == "t" else Replicate() for name in order]
        model.weight = nn.Parameter(distribute_tensor(whole, mesh, placements))
        mesh = model.weight.device_mesh
        dims = self.api.DataParallelMeshDims(**MESH_DIMS[names])
        self.api.fully_shard(model, mesh=mesh, dp_mesh_dims=dims, reshard_after_forward=order == "abt")
        output = model(torch.full((), 1.0 + 2 * mesh.get_local_rank("b"), device=self.device))
        (output.square().sum() / 2).backward()
        found = {
            "weight": model.weight.full_tensor(),
            "gradient": model.weight.grad.full_tensor(),
            "shard's size": torch.tensor(model.weight.to_local().numel()),
        }
        self.compare.identical(
            "the", found, {"weight": whole, "gradient": 5 * whole, "shard's size": torch.tensor(8)}
        )

    def split_and_sharded(self, names: tuple[str, ...], **dims: Any) -> tuple[Any, Tensor]:
        """A weight whose columns were split over a fourth dimension before sharding, and its whole."""
        mesh = init_device_mesh(self.device.type, (1, 2, 1, 2), mesh_dim_names=(*names, "tensor"))
        model, whole = Weighted(), torch.arange(32.0).view(8, 4)
        model.weight = nn.Parameter(distribute_tensor(whole, mesh, [*[Replicate()] * 3, Shard(1)]))
        named = self.api.DataParallelMeshDims(**dims)
        self.api.fully_shard(model, mesh=model.weight.device_mesh, dp_mesh_dims=named)
        return model.weight, whole

    @conforms("dtensors.mesh-dims")
    @needs_api("DataParallelMeshDims", Change.FLAT_SHARD_DIMENSIONS)
    def test_split_beside_replicas_and_two_sharded_dimensions(self) -> None:
        weight, whole = self.split_and_sharded(("copies", "a", "b"), shard=("a", "b"), replicate="copies")
        self.check_distribution(weight, whole, [[[0, 1], [2, 3]]], [None, 0, 1])

    @conforms("dtensors.mesh-dims")
    @needs_api("DataParallelMeshDims", Change.FLAT_SHARD_DIMENSIONS)
    def test_split_beside_three_sharded_dimensions(self) -> None:
        weight, whole = self.split_and_sharded(("a", "b", "c"), shard=("a", "b", "c"))
        self.check_distribution(weight, whole, [[0, 1], [2, 3]], [0, 1])

    @conforms("dtensors.placements")
    def test_whole_parameter_beside_tensor_parallel(self) -> None:
        """It is a DTensor of the tensor-parallel mesh again, which must know its new dtype."""
        drive = self.drive(
            TensorParallel, through=FullyShard(), tensor_parallel=2, precision=Precision(torch.bfloat16)
        )
        drive.model.blocks[0].unshard()
        weight = drive.model.blocks[0].up.weight
        found = [weight.placements, weight.dtype, (weight * 2).dtype, weight.to_local().dtype]
        self.assertEqual(found, [(Shard(0),), *[torch.bfloat16] * 3])

    @grid(reshard=(True, 2))
    @conforms("dtensors.placements")
    def test_between_forward_and_backward(self, reshard: int) -> None:
        trial = self.start(even_stack, through=FullyShard({"reshard_after_forward": reshard}))
        forward = trial.forward()
        with torch.no_grad():
            found = {name: p.full_tensor() for name, p in trial.model.named_parameters()}
        self.compare.identical("whole", found, trial.origin)
        trial.backward(forward)
        trial.check_gradients()

    @grid(shape=((2, 2, 1), (2, 1, 2), (1, 2, 2)))
    @conforms("dtensors.placements")
    def test_beside_two_model_parallel_dimensions(self, shape: tuple[int, ...]) -> None:
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("data", "experts", "tensor"))
        model, whole = Weighted(), torch.arange(32.0).view(8, 4)
        model.weight = nn.Parameter(distribute_tensor(whole, mesh["experts", "tensor"], [Shard(0), Shard(1)]))
        self.api.fully_shard(model, mesh=mesh["data"])
        output = model(torch.full((), 1.0 + 2 * mesh.get_local_rank("data"), device=self.device))
        (output.square().sum() / 2).backward()
        found = {"weight": model.weight.full_tensor(), "gradient": model.weight.grad.full_tensor()}
        mean_square = 5 if shape[0] == 2 else 1
        self.compare.identical("the", found, {"weight": whole, "gradient": mean_square * whole})

    @grid(world_size=(8,))
    @conforms("dtensors.placements")
    def test_smaller_reshard_beside_tensor_parallel(self) -> None:
        through = FullyShard({"reshard_after_forward": 2})
        self.start(TensorParallel, through=through, tensor_parallel=2).train(1)

    @grid(world_size=(3,))
    @conforms("dtensors.moves")
    @needs_devices(1)
    def test_to_the_host_and_back(self) -> None:
        trial = self.start(MLP, through=FullyShard())
        for _ in range(2):
            trial.train(1)
            trial.model.cpu()
            self.assertEqual({p.to_local().device.type for p in trial.model.parameters()}, {"cpu"})
            trial.model.to(self.device)
        trial.train(2)

    @conforms("dtensors.placements")
    def test_replicas_beside_tensor_parallel(self) -> None:
        self.start(TensorParallel, through=FullyShard(), replicas=2, tensor_parallel=2).train(2)

    @grid(meta=(False, True), world_size=(3,))
    @conforms("dtensors.assign")
    def test_assigned_state_is_trained(self, meta: bool) -> None:
        def shard(model: Any) -> nn.Module:
            mesh = init_device_mesh(self.device.type, (self.world_size,))
            state = {
                name: distribute_tensor(t.clone(), mesh, [Shard(0)]) for name, t in model.state_dict().items()
            }
            model.to("meta") if meta else model.apply(
                lambda module: [p.data.zero_() for p in module.parameters()]
            )
            for unit in (*model.blocks, model):
                self.api.fully_shard(unit, mesh=mesh)
            if not meta:
                model(torch.ones(1, 7, device=self.device)).sum().backward()
            model.load_state_dict(state, assign=True)
            return model

        self.start_wrapped(MLP, shard).train(3)

    @grid(way=("set", "swap", "register"), world_size=(3,))
    @conforms("dtensors.assign")
    def test_parameters_replaced_before_the_first_forward(self, way: str) -> None:
        def shard(model: Any) -> nn.Module:
            for unit in (*model.blocks, model):
                self.api.fully_shard(unit)
            for name, old in list(model.named_parameters()):
                new = nn.Parameter(old.detach().clone())
                old.detach().zero_()
                if way == "swap":
                    torch.utils.swap_tensors(old, new)
                else:
                    path, _, leaf = name.rpartition(".")
                    assign = setattr if way == "set" else nn.Module.register_parameter
                    assign(model.get_submodule(path), leaf, new)
            return model

        self.start_wrapped(MLP, shard).train(2)


class TestRecipes(FSDPTest):
    world_size = 3

    @conforms("dtensors.recipes")
    def test_distributed_checkpoint(self) -> None:
        trial = self.start(MLP, through=FullyShard(), optimizer=ADAMW)
        trial.train(2)
        resumed = self.start(MLP, through=FullyShard(), optimizer=ADAMW, variant=1)
        Checkpoint.of(trial, Format.SHARDED).restore(resumed)
        resumed.train(2)

    @conforms("dtensors.recipes")
    def test_full_state_from_the_first_rank(self) -> None:
        source, trial = (self.start(MLP, through=FullyShard(), variant=variant) for variant in (1, 0))
        state = get_model_state_dict(
            source.model, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
        )
        with trial.loading(source.origin):
            set_model_state_dict(
                trial.model, state, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
            )
        trial.train(2)

    @grid(order=(2.0, math.inf))
    @conforms("dtensors.recipes")
    def test_clipping(self, order: float) -> None:
        self.start(partial(Stack, (9, 9, 9)), through=FullyShard(), clip=Clip(0.05, order)).train(2)

    @conforms("dtensors.recipes")
    def test_overflow_in_one_shard(self) -> None:
        trial = self.start(Spiked, through=FullyShard(), loss_scale=8.0)
        trial.train(1, spike=PerRank(lambda place: math.inf if place == 0 else 0.0), element=4)
        trial.train(2)

    @grid(kind=OPTIMIZERS)
    @conforms("dtensors.recipes")
    def test_optimizer(self, kind: str) -> None:
        self.start(MLP, through=FullyShard(), optimizer=OPTIMIZERS[kind]).train(3)
