"""The methods of a unit whose parameters lie on two meshes, as a block's with experts do."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from fsdp_conformance import (
    Collective,
    FSDPTest,
    FullyShard,
    Model,
    Placement,
    conforms,
    floats,
    grid,
    needs_api,
)


class Shift(nn.Module):
    """Its backward reads no parameter, so it may go without a gather."""

    def __init__(self) -> None:
        super().__init__()
        self.own = nn.Parameter(torch.empty(5, 7))
        self.usual = nn.Parameter(torch.empty(7))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.5, 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.own + self.usual).tanh()


class Shifts(Model):
    def __init__(self) -> None:
        super().__init__()
        self.stem = Shift()
        self.blocks = nn.ModuleList([Shift(), Shift(), Shift()])
        self.inputs = floats(5, 7)

    def forward(self, x: Tensor) -> Tensor:
        for layer in (self.stem, *self.blocks):
            x = layer(x)
        return x


def reshard_again(model: Any) -> None:
    model.blocks[0].unshard()
    model.blocks[0].reshard()


#: name -> what is done to the model before its second step
CALLS: dict[str, Callable[[Any], object]] = {
    "nothing": lambda model: None,
    "stay_after_forward": lambda model: model.set_reshard_after_forward(False),
    "reshard_the_root": lambda model: model.set_reshard_after_forward(True),
    "stay_after_backward": lambda model: model.set_reshard_after_backward(False),
    "no_sync": lambda model: model.set_requires_gradient_sync(False),
    "no_all_reduce": lambda model: model.set_requires_all_reduce(False),
    "no_gather_in_backward": lambda model: model.blocks[1].set_unshard_in_backward(False),
    "unshard": lambda model: model.blocks[2].unshard(async_op=True).wait(),
    "reshard": reshard_again,
}


def by_mesh(seen: list[Collective]) -> dict[str, Counter[str]]:
    """The usual mesh shards among neighbours and replicates among the others. The own one is its mirror."""
    found = {"usual": Counter[str](), "own": Counter[str]()}
    for collective in (collective for collective in seen if "float" in collective.dtype):
        is_usual = (collective.ranks in ((0, 1), (2, 3))) != (collective.kind == "all_reduce")
        found["usual" if is_usual else "own"][collective.kind] += 1
    return found


class TestOwnMeshes(FSDPTest):
    world_size = 4

    def through(self, configure: Callable[[Any], object] = lambda model: None) -> FullyShard:
        mesh = DeviceMesh(self.device.type, [[0, 2], [1, 3]], mesh_dim_names=("copies", "shards"))
        own = self.api.ShardPlacementResult(Shard(0), self.api.HSDPMeshInfo(mesh, 1, 0))
        keywords = {"shard_placement_fn": lambda p: own if p.dim() == 2 else None}
        return FullyShard(keywords | {"reshard_after_forward": None}, configure)

    def traffic(self, through: FullyShard, call: str) -> list[Collective]:
        drive = self.drive(Shifts, through=through, replicas=2)
        drive.train(1)
        with self.collectives() as seen:
            CALLS[call](drive.model)
            drive.accumulate_all((True, True))
        return [collective for collective in seen if "float" in collective.dtype]

    @grid(call=CALLS)
    @conforms("own_meshes.methods")
    @needs_api("ShardPlacementResult")
    def test_each_mesh_has_the_traffic_of_one(self, call: str) -> None:
        alone = Counter(c.kind for c in self.traffic(FullyShard({"reshard_after_forward": None}), call))
        self.assertEqual(by_mesh(self.traffic(self.through(), call)), {"usual": alone, "own": alone})

    @conforms("own_meshes.methods")
    @needs_api("ShardPlacementResult")
    def test_prefetch_lists(self) -> None:
        drive, gathers = self.drive(Shifts, through=self.through(), replicas=2), []
        blocks, earlier = drive.model.blocks, len(self.collectives_so_far())
        blocks[0].set_modules_to_forward_prefetch([blocks[1], blocks[2]])
        blocks[2].set_modules_to_backward_prefetch([blocks[1], blocks[0]])

        def note(*_: object) -> None:
            gathers.append(
                [own["all_gather"] for own in by_mesh(self.collectives_so_far()[earlier:]).values()]
            )

        blocks[0].register_forward_pre_hook(note)
        blocks[2].register_forward_pre_hook(lambda block, _: block.own.register_hook(note) and None)
        drive.train(1)
        self.assertEqual(gathers, [[4, 4], [7, 7]])

    @grid(sums=(False, True))
    @conforms("own_meshes.methods")
    @needs_api("ShardPlacementResult")
    def test_divide_factor(self, sums: bool) -> None:
        def configure(model: Any) -> None:
            for unit in (*model.blocks, model):
                unit.set_gradient_divide_factor(2.0 * self.world_size)
                unit.set_force_sum_reduction_for_comms(sums)
            model.register_full_backward_pre_hook(lambda _, gradients: (2 * gradients[0],))

        self.start(Shifts, through=self.through(configure), replicas=2).train(2)

    @conforms("own_meshes.methods")
    @needs_api("ShardPlacementResult")
    def test_roots_train_on_shared_streams(self) -> None:
        trials = [self.start(Shifts, through=self.through(), replicas=2, variant=n) for n in range(2)]
        self.api.share_comm_ctx([trial.model for trial in trials])
        for trial in trials:
            trial.train(1)

    @conforms("own_meshes.methods")
    @needs_api("ShardPlacementResult")
    def test_from_the_meta_device(self) -> None:
        self.start(Shifts, through=self.through(), replicas=2, placement=Placement.META).train(2)
