"""Models that hold their parameters and buffers in unusual ways: each trains, and is saved and loaded."""

import abc
import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fsdp_conformance import (
    ADAMW,
    Checkpoint,
    Drive,
    Format,
    FSDPTest,
    FullyShard,
    Wrapper,
    conforms,
    for_pytorchs_engines,
    grid,
    in_every_setup,
)
from fsdp_conformance.models import MLP, Block, Stack

WIDTH = 11
T = TypeVar("T")


class Listed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gains = nn.ParameterList(torch.rand(WIDTH) + 0.5 for _ in range(2))
        self.shifts = nn.ParameterDict({"last": torch.rand(WIDTH)})
        self.register_parameter("no_parameter", None)
        self.register_buffer("no_buffer", None)
        self.register_module("no_module", None)

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.gains[0]).tanh() * self.gains[1] + self.shifts["last"]


class Chain(nn.ModuleList):
    """A container with a forward of its own, and a child that is false, being empty."""

    def __init__(self) -> None:
        super().__init__([nn.Sequential(), Block()])

    def forward(self, x: Tensor) -> Tensor:
        return self[1](self[0](x))


class Averaging(Block):
    """It assigns a new tensor to its buffers in each forward, and one of them grows."""

    level: Tensor
    table: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("level", torch.rand(()))
        self.register_buffer("table", torch.ones(1), persistent=False)
        self.register_buffer("mask", torch.rand(WIDTH) < 0.7)
        self.register_buffer("nothing", torch.zeros(0))

    def forward(self, x: Tensor) -> Tensor:
        self.level, self.table = self.level / 2 + 1, self.table.repeat(2)
        return super().forward(x * self.get_buffer("mask")) * self.level.to(x.dtype) / 2


#: Models use these words for their own purposes, and so might an engine.
COMMON_NAMES = ("config", "context", "device", "dtype", "group", "index", "mesh", "params", "rank", "state")


class Configured(Block):
    def __init__(self) -> None:
        super().__init__()
        for name in COMMON_NAMES:
            setattr(self, name, 1 / len(COMMON_NAMES))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * sum(getattr(self, name) for name in COMMON_NAMES)


class Wide(Block):
    """A gain in float64 beside layers in float32."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.rand(WIDTH, dtype=dtype) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return (super().forward(x) * self.gain).to(x.dtype)


class Interface(abc.ABC):
    @abc.abstractmethod
    def forward(self, x: Tensor) -> Tensor: ...


class Abstract(Interface, Block):
    """Its first base is no module."""

    forward = Block.forward


class Typed(Generic[T], Block):
    pass


class Slotted(Block):
    __slots__ = ("note",)


class Pooled(Block):
    def __new__(cls, *sizes: int) -> "Pooled":
        return super().__new__(cls)


class Delegating(nn.Module):
    """It hands unknown attributes on to its layer, as PEFT's wrappers do."""

    def __init__(self) -> None:
        super().__init__()
        self.base = Block()

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name == "base" else getattr(self.base, name)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x)


class Coded(Block):
    """Frozen parameters that are no floats, as quantized layers have."""

    def __init__(self) -> None:
        super().__init__()
        self.codes = nn.Parameter(torch.randint(1, 4, (WIDTH,), dtype=torch.int8), requires_grad=False)
        self.mask = nn.Parameter(torch.rand(WIDTH) < 0.7, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x * self.mask) / self.codes


def of_blocks(make: Callable[[], nn.Module]) -> MLP:
    model = MLP(depth=0)
    model.blocks.extend([make(), make()])
    return model


def with_similar_names() -> MLP:
    """Each name begins or ends like another, and a unit's is also that of a layer inside a unit."""
    model = MLP(depth=0)
    names = ("up", "up1", "up10", "setup", "weight")
    model.blocks.append(nn.Sequential(OrderedDict((name, Block()) for name in names)))
    model.units = ["blocks.0.up", "blocks.0.up10", "blocks.0.weight"]
    return model


def with_empty_units() -> MLP:
    """`blocks.0` has only another unit, and `blocks.1` only a buffer."""
    model = MLP(depth=0)
    model.blocks.extend([nn.Sequential(Block()), nn.Tanh()])
    model.blocks[1].register_buffer("note", torch.rand(3))
    model.units = ["blocks.0.0", "blocks.0", "blocks.1"]
    return model


MODELS: dict[str, Callable[[], Any]] = {
    "parameter_containers": partial(of_blocks, Listed),
    "module_containers": partial(of_blocks, Chain),
    "replaced_buffers": partial(of_blocks, Averaging),
    "similar_names": with_similar_names,
    "empty_units": with_empty_units,
    "empty_root": Stack,
}


class TestStructures(FSDPTest):
    world_size = 3

    @grid(model=MODELS)
    @conforms("structures.train")
    def test_trains(self, model: str) -> None:
        self.start(MODELS[model]).train(2)

    @conforms("structures.train")
    def test_attributes_with_common_names(self) -> None:
        self.start(partial(of_blocks, Configured)).train(2)

    @grid(block=(Abstract, Typed, Slotted, Pooled, Delegating))
    @conforms("structures.classes")
    def test_class(self, block: type[nn.Module]) -> None:
        self.start(partial(of_blocks, block)).train(1)

    @conforms("extensions.mixed-dtypes")
    @in_every_setup()
    def test_frozen_integers(self) -> None:
        source, trial = (
            self.start(partial(of_blocks, Coded), through=FullyShard(), variant=n) for n in range(2)
        )
        source.train(2)
        Checkpoint.of(source, Format.LOCAL).restore(trial)
        trial.evaluate()

    @conforms("structures.dtypes")
    def test_wider_parameter_in_a_unit(self, trigger: bool) -> None:
        self.start(partial(of_blocks, partial(Wide, torch.float64 if trigger else torch.float32))).train(2)

    @grid(model=MODELS, format=(Format.FULL_WITH_OPTIMIZER, Format.SHARDED))
    @conforms("structures.saved")
    def test_resumes(self, model: str, format: Format) -> None:
        source, trial = (self.start(MODELS[model], optimizer=ADAMW, variant=variant) for variant in range(2))
        source.train(1)
        Checkpoint.of(source, format).restore(trial)
        trial.train(1)


def checkpointed() -> MLP:
    return of_blocks(lambda: checkpoint_wrapper(Block()))


class TestStructuresInFSDP1(FSDPTest):
    """The model is saved as a part of a plain module, as a trainer's is."""

    @grid(model=[*MODELS, "checkpointed"], kind=("FULL", "SHARDED", "LOCAL"))
    @conforms("structures.state-types")
    def test_state_of_a_parent(self, model: str, kind: str) -> None:
        def parent_of(drive: Drive) -> nn.Module:
            fsdp, module = self.api.FullyShardedDataParallel, drive.sharded.module
            fsdp.set_state_dict_type(module, self.api.StateDictType[f"{kind}_STATE_DICT"])
            return nn.ModuleDict({"model": module})

        flat, factory = Wrapper({"use_orig_params": False}), MODELS.get(model, checkpointed)
        source, target = (self.drive(factory, through=flat, variant=variant) for variant in range(2))
        source.train(1)
        parent_of(target).load_state_dict(copy.copy(parent_of(source).state_dict()))
        self.compare.identical("loaded", target.state(), source.state())

    @grid(orig=(False, True))
    @conforms("structures.state-types")
    @for_pytorchs_engines()
    def test_optimizer_state_loads_as_it_was_held(self, orig: bool) -> None:
        """Stricter optimizers than PyTorch's own refuse state for a shard that they hold none for."""
        fsdp = self.api.FullyShardedDataParallel
        drive = self.drive(MLP, through=Wrapper({"use_orig_params": orig}), optimizer=ADAMW)
        drive.train(1)
        model, optimizer = drive.sharded.module, drive.sharded.optimizer

        def held() -> dict[str, Tensor]:
            state = optimizer.state_dict()["state"]
            return {
                f"{key} {kind}": t.to("cpu", copy=True) for key in state for kind, t in state[key].items()
            }

        before, saved = held(), fsdp.optim_state_dict(model, optimizer)
        optimizer.load_state_dict(fsdp.optim_state_dict_to_load(model, optimizer, saved))
        self.compare.identical("optimizer state", held(), before)
