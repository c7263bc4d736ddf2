"""The small models and loops that reproductions share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def device() -> torch.device:
    return torch.device("sim", dist.get_rank()) if hasattr(torch, "sim") else torch.device("cpu")


def layers(count: int = 3, width: int = 4) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count))).to(device())


def layer_in_two_blocks() -> nn.Sequential:
    first, shared, last = layers()
    return nn.Sequential(nn.Sequential(first, shared), nn.Sequential(shared, last))


def data(*shape: int) -> Tensor:
    """The same on every rank, so that an unsharded copy of the model is the oracle."""
    return torch.randn(shape or (2, 4), generator=torch.Generator().manual_seed(1)).to(device())


def distance(got: dict[str, Tensor], wanted: dict[str, Tensor]) -> str:
    worst = max(float((got[name].cpu() - tensor.cpu()).abs().max()) for name, tensor in wanted.items())
    return f"largest difference from plain PyTorch: {worst:.2g}"


def step(model: Any, optimizer: Any, *args: Any) -> None:
    model(data(), *args).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def evaluate_and_step(model: Any, optimizer: Any, x: Tensor) -> None:
    model(x).sum().backward()
    with torch.no_grad():
        model(x)
    optimizer.step()


def evaluate_inside_a_step(model: Any, optimizer: Any) -> None:
    evaluate_and_step(model, optimizer, data())
    optimizer.zero_grad()
    step(model, optimizer)


class Viewing(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x).view(-1)


class Recomputed(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self:
            x = checkpoint(nn.Sequential(layer, nn.Tanh()), x, use_reentrant=False)
        return x


class RecomputedTwice(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self[0](x)
        for index in (1, 2, 1):
            x = checkpoint(self[index], x, use_reentrant=True)
        return x


class Routed(nn.Sequential):
    def forward(self, x: torch.Tensor, route: tuple[int, ...] = (0, 1, 2)) -> torch.Tensor:
        for index in route:
            x = self[index](x)
        return x


def races_in(run: Callable[[], object]) -> str:
    from fsdp_conformance import sim

    with sim.record_races() as log:
        run()
    return f"{len(log.races)} race(s): {log.races[0] if log.races else ''}"


class Storing(nn.Sequential):
    """Its first layers' output is kept, for a loss that does not use what the model returns."""

    def forward(self, x: Tensor) -> Tensor:
        self.stored = self[1](self[0](x))
        return self[2](self.stored)


class Turning(nn.Module):
    """Multiplies by the imaginary unit."""

    def __init__(self) -> None:
        super().__init__()
        self.turns = nn.Parameter(torch.full((4,), 1j, device=device()))

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.turns).imag


@dataclass
class Derived:
    source: Tensor
    twice: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.twice = 2 * self.source


class Unpacking(nn.Linear):
    """Takes any container, and returns what `pack` makes of its output."""

    def forward(self, box: Any, unpack: Callable[[Any], Tensor], pack: Any = Tensor.clone) -> Any:  # type: ignore[override]
        return pack(super().forward(unpack(box)))


class Position(nn.Embedding):
    def forward(self, length: int) -> Tensor:  # type: ignore[override]
        return self.weight[:length]


class Positioned(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(Position(4, 4, device=device()))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self[0](3))


class Caching(nn.Sequential):
    """Its layer's output comes as an attribute of a plain object."""

    def __init__(self) -> None:
        super().__init__(Unpacking(4, 4, device=device()))

    def forward(self, x: Tensor) -> Tensor:
        return self[0](x.requires_grad_(), Tensor.clone, lambda output: SimpleNamespace(output=output)).output


def recurrent_beside_plain(shard: Callable[[nn.Module], Any]) -> str:
    """It needs an accelerator, where cuDNN moves the weights of such a layer."""
    outputs = []
    for prepare in (shard, lambda model: model):
        torch.manual_seed(0)
        model = prepare(nn.LSTM(4, 4).to(device()))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(data())[0].sum().backward()
        optimizer.step()
        outputs.append({"output": model(data())[0].detach()})
    return f"after one step, the output's {distance(*outputs)}"
