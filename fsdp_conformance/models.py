"""Small models for cases. Sizes are odd, so that shards are uneven; activations are smooth, so that
rounding never flips a branch.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fsdp_conformance.oracle.parallel_layers import GroupedExperts, gather_over
from fsdp_conformance.oracle.workload import Model, floats, tokens

__all__ = [
    "MLP",
    "Block",
    "Buffered",
    "ConvNet",
    "ExpertParallel",
    "Experts",
    "LongContext",
    "Scaled",
    "Spiked",
    "Stack",
    "Summed",
    "TensorParallel",
    "TiedLM",
    "Transformer",
]


class Block(nn.Module):
    """A residual pair of layers."""

    def __init__(self, width: int = 11, hidden: int = 13) -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(x).tanh())


class Scaled(Block):
    """It keeps a factor outside its parameters and buffers, as float8 layers do."""

    factor = 1.0

    def get_extra_state(self) -> dict[str, float]:
        return {"factor": self.factor}

    def set_extra_state(self, state: dict[str, float]) -> None:
        self.factor = state["factor"]

    def forward(self, x: Tensor) -> Tensor:
        self.factor /= 2
        return super().forward(x) * (1 + self.factor)


class MLP(Model):
    """`stem`, `blocks` and `head`. The blocks are units, and the root keeps the rest."""

    def __init__(self, depth: int = 3, width: int = 11) -> None:
        super().__init__()
        self.stem = nn.Linear(7, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 5)
        self.inputs = floats(6, 7)

    def forward(self, x: Tensor, route: Sequence[int] | None = None) -> Tensor:
        """`route`: which blocks to call, in which order."""
        x = self.stem(x).tanh()
        for index in range(len(self.blocks)) if route is None else route:
            x = self.blocks[index](x)
        return self.head(x)


class Stack(Model):
    """Linear `layers` of the given widths, each a unit. The root has no parameters of its own."""

    def __init__(self, widths: Sequence[int] = (8, 8, 8), *, bias: bool = True, rows: int = 4) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b, bias=bias) for a, b in pairwise(widths))
        self.inputs = floats(rows, widths[0])

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = layer(x).tanh()
        return self.layers[-1](x)


class ConvNet(Model):
    """Four-dimensional weights, and batch-norm buffers that differ between ranks."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.Tanh())
            for a, b in pairwise((3, 5, 7))
        )
        self.head = nn.Linear(7, 5)
        self.inputs = floats(4, 3, 5, 5)

    def forward(self, x: Tensor) -> Tensor:
        for stage in self.stages:
            x = stage(x)
        return self.head(x.mean((2, 3)))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.mlp = Block(width, 2 * width + 1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.mlp(x + self.out(attended.transpose(1, 2).flatten(2)))


class Transformer(Model):
    """Integer inputs, a parameter that the root uses directly, and units inside units."""

    def __init__(self, depth: int = 2, width: int = 12, vocabulary: int = 19) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.position = nn.Parameter(torch.empty(5, width))
        self.layers = nn.ModuleList(Attention(width, heads=2) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.reset_parameters()
        self.inputs = tokens(vocabulary, 3, 5)
        self.units = ["embedding", "layers.0.mlp", *(f"layers.{index}" for index in range(depth))]

    def reset_parameters(self) -> None:
        nn.init.normal_(self.position, std=0.5)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids) + self.position
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


class TiedLM(Model):
    """`head` shares its weight with `embedding`; both are in the root unit by default."""

    def __init__(self, tied: bool = True) -> None:
        super().__init__()
        self.embedding = nn.Embedding(17, 11)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(11, 17, bias=False)
        if tied:
            self.embedding.weight = self.head.weight
        self.inputs = tokens(17, 4, 6)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x.tanh())


class Gate(nn.Module):
    """Scales by three buffers that stay the same on all ranks: saved, unsaved, and a counter."""

    gain: Tensor
    offset: Tensor
    calls: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("gain", torch.rand(width) + 0.5)
        self.register_buffer("offset", torch.linspace(-1, 1, width), persistent=False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def reset_parameters(self) -> None:
        self.gain.copy_(torch.linspace(0.5, 1.5, len(self.gain)))
        self.offset.copy_(torch.linspace(-1, 1, len(self.offset)))
        self.calls.zero_()

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            self.calls += 1
        return x * self.gain.to(x.dtype) + self.offset.to(x.dtype) + self.calls.to(x.dtype) / 16


class Buffered(MLP):
    """An MLP with buffers in a unit and in the root."""

    def __init__(self) -> None:
        super().__init__(depth=2)
        self.blocks[0] = nn.Sequential(Gate(11), Block())
        self.gate = Gate(5)

    def forward(self, x: Tensor, route: Sequence[int] | None = None) -> Tensor:
        return self.gate(super().forward(x, route))


class Mixture(nn.Module):
    def __init__(self, hidden: Sequence[int]) -> None:
        super().__init__()
        self.shared = nn.Linear(11, 11)
        self.experts = nn.ModuleList(Block(11, size) for size in hidden)

    def forward(self, x: Tensor, expert: int) -> Tensor:
        return self.experts[expert](self.shared(x).tanh())


class Experts(Model):
    """Each forward uses one of several experts, which are all in the unit `mixture`."""

    def __init__(self, hidden: Sequence[int] = (13, 13, 13)) -> None:
        super().__init__()
        self.stem = nn.Linear(7, 11)
        self.mixture = Mixture(hidden)
        self.head = nn.Linear(11, 5)
        self.inputs = floats(6, 7)
        self.units = ["mixture"]

    def forward(self, x: Tensor, expert: int = 0) -> Tensor:
        return self.head(self.mixture(self.stem(x), expert))


class Spiked(MLP):
    """`spike` is added to the gradient of one element, so that it lands in a single rank's shard."""

    def forward(self, x: Tensor, spike: float = 0.0, element: int = 0) -> Tensor:  # type: ignore[override]
        chosen = self.head.bias[element].clone()
        if chosen.requires_grad:
            chosen.register_hook(lambda gradient: gradient + spike)
        return super().forward(x) + 0 * chosen


class Constant(nn.Module):
    def __init__(self, value: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((7, 3), value))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight


class Summed(Model):
    """Every element's gradient is exactly the loss's weight: for cases whose arithmetic must be exact."""

    def __init__(self, value: float = 0.0) -> None:
        super().__init__()
        self.layers = nn.ModuleList([Constant(value)])
        self.last = Constant(value)
        self.inputs = floats(7, 3)
        self.loss = lambda output, _: output.float().sum()

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.layers[0](x))


class TensorParallel(MLP):
    """An MLP of even sizes, whose blocks tensor parallelism can split."""

    def __init__(self, depth: int = 2) -> None:
        super().__init__(depth, width=8)
        self.blocks = nn.ModuleList(Block(8, 16) for _ in range(depth))

    def parallelize(self, mesh: DeviceMesh) -> None:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        for block in self.blocks:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


class ExpertParallel(MLP):
    """Each block is followed by a layer of four experts."""

    def __init__(self) -> None:
        super().__init__(depth=2)
        self.experts = nn.ModuleList(GroupedExperts(11) for _ in self.blocks)

    def distribute_experts(self, mesh: DeviceMesh) -> list[GroupedExperts]:
        layers = [layer for layer in self.modules() if isinstance(layer, GroupedExperts)]
        for layer in layers:
            layer.distribute(mesh)
        return layers

    def forward(self, x: Tensor, busy: Sequence[int] = (0, 1, 2, 3)) -> Tensor:  # type: ignore[override]
        x = self.stem(x).tanh()
        for block, experts in zip(self.blocks, self.experts, strict=True):
            x = x + experts(block(x), busy)
        return self.head(x)


class LongContext(MLP):
    """Its rows are one sequence, and attend to one another. Each context-parallel rank takes some."""

    def __init__(self) -> None:
        super().__init__(depth=2)
        self.inputs = floats(8, 7)
        self.mesh: DeviceMesh | None = None

    def split_context(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        mesh = self.mesh
        x = self.stem(x if mesh is None else x.chunk(mesh.size())[mesh.get_local_rank()]).tanh()
        for block in self.blocks:
            keys = x if mesh is None else gather_over(mesh, x)
            x = block(x + (x @ keys.T / 4).softmax(-1) @ keys)
        return self.head(x) if mesh is None else gather_over(mesh, self.head(x))
