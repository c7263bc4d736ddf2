"""Sizes that the world size does not divide."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Shard

from fsdp_conformance import (
    PLAIN_SGD,
    Change,
    Checkpoint,
    Drive,
    Format,
    FSDPTest,
    FullyShard,
    Model,
    Precision,
    Units,
    conforms,
    floats,
    grid,
    needs_api,
    needs_devices,
)
from fsdp_conformance.models import Stack


class Oddments(Model):
    """Parameters of the given shapes, in one unit. Every element reaches the output with its own weight."""

    def __init__(self, *shapes: tuple[int, ...]) -> None:
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.odd = nn.ParameterList(nn.Parameter(torch.randn(shape)) for shape in shapes)
        self.inputs = floats(2, 3)
        self.shapes_seen: list[tuple[int, ...]] = []

    def forward(self, x: Tensor) -> Tensor:
        y = self.linear(x)
        self.shapes_seen = [tuple(parameter.shape) for parameter in self.odd]
        for parameter in self.odd:
            ramp = torch.arange(1, parameter.numel() + 1, device=x.device).sqrt()
            y = y + (parameter.flatten()[:, None, None] * ramp[:, None, None] * x).sin().sum(0) / 4
        return y


ODD_SHAPES = ((7,), (1,), (5, 3), (1, 11), (2, 3, 5), (3, 1, 1, 2))


class TestUneven(FSDPTest):
    @grid(world_size=(2, 3, 4))
    @conforms("uneven.parity")
    def test_one_row_each(self) -> None:
        """Linear(3, 3) without bias; each rank feeds one row of its own; one SGD step."""
        self.start(lambda: Stack((3, 3), bias=False, rows=1), units=Units.ROOT, optimizer=PLAIN_SGD).train(1)

    @grid(world_size=(2, 3, 4))
    @conforms("uneven.parity")
    def test_primes(self) -> None:
        self.start(lambda: Stack((5, 7, 13, 11, 17))).train(3)

    @grid(world_size=(3, 4))
    @conforms("uneven.parity")
    def test_fewer_rows_than_ranks(self) -> None:
        self.start(lambda: Stack((5, 2, 3, 1))).train(3)

    @grid(world_size=(2, 4))
    @conforms("uneven.parity")
    def test_units_that_leave_ranks_empty(self) -> None:
        """A unit of one element, and five rows, of which the last of four ranks gets none."""
        self.start(lambda: Stack((3, 5, 1, 1, 2), bias=False)).train(3)

    @grid(world_size=(2, 3, 4))
    @conforms("uneven.parity")
    def test_odd_parameters_in_one_unit(self) -> None:
        self.start(lambda: Oddments(*ODD_SHAPES)).train(3)

    @grid(world_size=(3, 4))
    @conforms("uneven.padding")
    def test_padding_never_shows(self) -> None:
        trial = self.start(lambda: Oddments(*ODD_SHAPES))
        for _ in range(2):
            trial.train(1)
            self.assertEqual(trial.model.shapes_seen, list(ODD_SHAPES), "the shapes that forward saw")

    @grid([{"kind": "scalar"}, {"kind": "empty"}], world_size=(1, 3))
    @conforms("uneven.scalars")
    def test_parameter_without_rows(self, kind: str, trigger: bool) -> None:
        shape = {"scalar": (), "empty": (0, 3)}[kind] if trigger else (1,)
        self.start(lambda: Oddments((5,), shape, (2, 3))).train(3)

    @grid(kind=("scalar", "empty"), world_size=(3,))
    @conforms("uneven.scalars")
    def test_parameter_without_rows_is_saved(self, kind: str, trigger: bool) -> None:
        shape = {"scalar": (), "empty": (0, 3)}[kind] if trigger else (3,)
        first, second = (self.start(lambda: Oddments((5,), shape), variant=variant) for variant in range(2))
        first.train(1)
        Checkpoint.of(first, Format.SHARDED).restore(second)
        second.train(2)


def by_columns(**keywords: Any) -> FullyShard:
    return FullyShard({"shard_placement_fn": lambda p: Shard(p.dim() - 1), **keywords})


#: Over four ranks, the last holds none of 5 or 6 columns, and one of 10.
RAGGED = partial(Stack, (5, 6, 10, 4))
SETUPS: dict[str, dict[str, Any]] = {
    "plain": {},
    "hybrid": {"replicas": 2},
    "offload": {"offload": True},
    "low": {"precision": Precision(torch.bfloat16)},
}


@needs_api(Change.UNEVEN_ANY_DIMENSION)
class TestUnevenColumns(FSDPTest):
    world_size = 4

    @grid(setup=SETUPS)
    @conforms("uneven.any-dimension")
    def test_columns(self, setup: str) -> None:
        trial = self.start(RAGGED, through=by_columns(), **SETUPS[setup])
        count, whole = trial.layout.mesh.shape[-1], trial.origin["layers.0.weight"]
        own = [*whole.chunk(count, 1), whole[:, :0]][self.rank % count]
        self.compare.identical(
            "shard of", {"weight": trial.model.layers[0].weight.to_local()}, {"weight": own}
        )
        trial.train(3, syncs=(False, True))

    @conforms("uneven.any-dimension")
    def test_columns_resharded_to_pairs(self) -> None:
        self.start(RAGGED, through=by_columns(reshard_after_forward=2)).train(3)

    @conforms("uneven.any-dimension")
    @needs_devices(1)
    def test_timing_of_columns(self) -> None:
        def train(drive: Drive) -> None:
            drive.preload(3)
            for _ in range(3):
                drive.train(1)
                drive.model.set_post_optim_event(torch.accelerator.current_stream().record_event())

        self.check_timing_independence(RAGGED, train, through=by_columns())
