"""PyTorch's own layers, which do more with their parameters than multiply by them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations

from fsdp_conformance import FSDPTest, Model, Precision, conforms, floats, grid

WIDTH, BF16 = 6, torch.bfloat16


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


class Recurrent(nn.LSTM):
    """It computes with a list of its weights, which it keeps beside the module's parameters."""

    def __init__(self) -> None:
        super().__init__(WIDTH, WIDTH, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)[0]


class Rotary(nn.Module):
    """Turns pairs of features by complex numbers. Llama keeps those in a buffer, and S4 trains them."""

    def __init__(self, trained: bool = False) -> None:
        super().__init__()
        turns = torch.polar(torch.ones(4, WIDTH // 2), 3 * torch.rand(4, WIDTH // 2))
        self.turns = nn.Parameter(turns) if trained else nn.Buffer(turns)

    def forward(self, x: Tensor) -> Tensor:
        pairs = torch.complex(*x.to(self.turns.dtype.to_real()).chunk(2, -1))
        return torch.view_as_real(pairs * self.turns).flatten(-2).to(x.dtype)


def linear() -> nn.Linear:
    return nn.Linear(WIDTH, WIDTH)


def rotated() -> nn.Module:
    return nn.Sequential(linear(), Rotary())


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
    "recurrent": Recurrent,
    "complex_buffer": rotated,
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
        # In plain PyTorch, a spectral norm's buffers must have the dtype of its weight.
        setup = {"precision": Precision()} if layer == "spectral_norm" else {}
        trial = self.start(lambda: Layered(STANDARD[layer]), **setup)
        for _ in range(2):
            trial.train(1)
            trial.evaluate()

    @grid(layout=LAYOUTS)
    @conforms("layers.layouts")
    def test_other_layout(self, layout: str, trigger: bool) -> None:
        self.start(lambda: Layered(LAYOUTS[layout][trigger])).train(2)

    @grid(cast_buffers=(False, True))
    @conforms("layers.standard")
    def test_complex_buffer_in_mixed_precision(self, cast_buffers: bool) -> None:
        self.start(
            lambda: Layered(rotated), precision=Precision(BF16, buffer=BF16 if cast_buffers else None)
        ).evaluate()

    @conforms("layers.complex")
    def test_complex_parameter(self, trigger: bool) -> None:
        self.start(lambda: Layered(partial(Rotary, trained=True) if trigger else rotated)).train(2)
