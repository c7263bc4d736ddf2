"""PyTorch's own layers, which do more with their parameters than multiply by them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations

from fsdp_conformance import FSDPTest, Model, conforms, floats, grid

WIDTH = 6


class Lookup(nn.Embedding):
    """Row 0 is padding, and gets no gradient."""

    def __init__(self) -> None:
        super().__init__(5, WIDTH, padding_idx=0)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(torch.arange(x.shape[1], device=x.device)).tanh()


class Autocast(nn.Linear):
    """Autocast keeps its copy of a weight for the second use."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(super().forward(x).tanh()).to(x.dtype)


class Convolution(nn.Conv2d):
    def __init__(self) -> None:
        super().__init__(4, 4, (2, 3), padding=(0, 1))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.view(-1, 4, 2, 3).repeat(1, 1, 2, 1))[:, :, :2].reshape(x.shape)


def linear() -> nn.Linear:
    return nn.Linear(WIDTH, WIDTH)


def transposed() -> nn.Module:
    """As a weight is that was converted from another library's layout."""
    layer = linear()
    layer.weight = nn.Parameter(layer.weight.detach().t())
    return layer


class Layered(Model):
    """Two layers of one kind. Each is a unit."""

    def __init__(self, layer: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.stem = linear()
        self.layers = nn.ModuleList([layer(), layer()])
        self.inputs = floats(3, 4, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for layer in self.layers:
            x = (x + layer(x).tanh()) / 2
        return x


STANDARD: dict[str, Callable[[], nn.Module]] = {
    # It uses its children's weights without calling them, and has another path for evaluation.
    "encoder": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 10, 0.0, "gelu", 0.25, batch_first=True),
    "embedding": Lookup,
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    # Its forward writes to buffers what it has computed from the weight.
    "spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "autocast": lambda: Autocast(WIDTH, WIDTH),
}
#: name -> the usual layer, and the one with another layout
LAYOUTS: dict[str, tuple[Callable[[], nn.Module], Callable[[], nn.Module]]] = {
    "transposed": (linear, transposed),
    "channels_last": (Convolution, lambda: Convolution().to(memory_format=torch.channels_last)),  # type: ignore[call-overload]
}


class TestLayers(FSDPTest):
    @grid(layer=STANDARD)
    @conforms("layers.standard")
    def test_trains_and_evaluates(self, layer: str) -> None:
        trial = self.start(lambda: Layered(STANDARD[layer]))
        for _ in range(2):
            trial.train(1)
            trial.evaluate()

    @grid(layout=LAYOUTS)
    @conforms("layers.layouts")
    def test_other_layout(self, layout: str, trigger: bool) -> None:
        self.start(lambda: Layered(LAYOUTS[layout][trigger])).train(2)
