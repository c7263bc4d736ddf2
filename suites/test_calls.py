"""Units that take, return and call other things than one activation after another."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fsdp_conformance import (
    PLAIN_SGD,
    FSDPTest,
    FullyShard,
    Model,
    PerRank,
    conforms,
    floats,
    grid,
    in_every_setup,
)
from fsdp_conformance.models import MLP

WIDTH = 7
Body = Callable[..., Any]


class Unit(nn.Linear):
    def __init__(self, body: Body) -> None:
        super().__init__(WIDTH, WIDTH)
        self.body = body

    def linear(self, x: Tensor) -> Tensor:
        return super().forward(x)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.body(self, *args, **kwargs)


class Calling(Model):
    """Two units whose forward is `body(unit, ...)`. `use(unit, other, x)` calls one and gives the next x."""

    def __init__(self, body: Body, use: Body) -> None:
        super().__init__()
        self.use = use
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList([Unit(body), Unit(body)])
        self.head = nn.Linear(WIDTH, 5)
        self.inputs = floats(4, WIDTH)

    def forward(self, x: Tensor, rows: int = 4) -> Tensor:
        x = self.stem(x)
        for unit, other in zip(self.layers, reversed(self.layers), strict=True):
            x = x + nn.functional.pad(self.use(unit, other, x[:rows]).tanh(), (0, 0, 0, len(x) - rows))
        return self.head(x)


def plainly(unit: Unit, other: Unit, x: Tensor) -> Tensor:
    return unit(x)


def linear(unit: Unit, x: Tensor) -> Tensor:
    return unit.linear(x)


def append_output(unit: Unit, x: Tensor) -> list[Tensor]:
    return [x, unit.linear(x)]


def recursion(unit: Unit, x: Tensor, depth: int = 1) -> Tensor:
    """It needs its weights again after the inner call has ended."""
    return unit.linear(unit(unit.linear(x).tanh(), depth - 1) if depth else x)


#: name -> a unit's forward, and how the model calls it
SIGNATURES: dict[str, tuple[Body, Body]] = {
    "no_arguments": (lambda unit: unit.linear(unit.bias), lambda unit, _, x: x * unit()),
    "no_tensors": (lambda unit, rows: unit.weight[:rows].exp(), lambda unit, _, x: x * unit(len(x))),
    "one_tensor_thrice": (
        lambda unit, query, key, value: unit.linear(query * key) + value,
        lambda unit, _, x: unit(x, x, value=x),
    ),
    "returns_its_input": (lambda unit, x: x, plainly),
    "input_beside_output": (append_output, lambda unit, _, x: torch.mul(*unit(x))),
    "returns_nothing": (lambda unit, x: None, lambda unit, _, x: unit(x) or x),
    "returns_integers": (lambda unit, x: unit.linear(x).isfinite().long(), lambda unit, _, x: x * unit(x)),
    # The gradients that these give are expanded and transposed, not contiguous.
    "weight_is_summed": (lambda unit, x: x * unit.weight.sum() + unit.bias.mean(), plainly),
    "weight_is_not_transposed": (lambda unit, x: x @ unit.weight + unit.bias, plainly),
}
#: name -> the same, where one unit's call lies inside another call
NESTINGS: dict[str, tuple[Body, Body]] = {
    "itself": (recursion, plainly),
    "its_neighbour": (
        lambda unit, x, other=None: unit.linear(other(unit.linear(x).tanh()) if other else x),
        lambda unit, other, x: unit(x, other),
    ),
}


@dataclass(frozen=True, slots=True)
class Sealed:
    hidden: Tensor


@dataclass
class Derived:
    source: Tensor
    hidden: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.hidden = self.source.sin()


@dataclass
class Output(OrderedDict):
    """Both a dataclass and a dict, as Transformers' outputs are."""

    loss: Tensor | None = None
    hidden: Tensor | None = None

    def __post_init__(self) -> None:
        self["hidden"] = self.hidden


class Features(dict):
    @property
    def hidden(self) -> Tensor:
        return self["hidden"]


class Cache:
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def hidden_of(box: Any) -> Tensor:
    return box.hidden


#: name -> how to put a tensor in, and how to take it out by what only that class has
BOXES: dict[str, tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]] = {
    "frozen_dataclass": (Sealed, hidden_of),
    "derived_field": (Derived, hidden_of),
    "model_output": (lambda x: Output(hidden=x), lambda box: box.hidden + box["hidden"]),
    "dict_subclass": (lambda x: Features(hidden=x), hidden_of),
    "defaultdict": (
        lambda x: defaultdict[str, Any](int, hidden=x),
        lambda box: box["hidden"] + box["absent"],
    ),
    "packed_sequence": (lambda x: PackedSequence(x, torch.tensor([len(x)])), lambda box: box.data),
    "with_a_size": (lambda x: (x, x.shape), lambda box: box[0] / box[1].numel() ** 0.1),
    "named_result": (lambda x: x[None].max(0), lambda box: box.values),
}


def boxing(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> Calling:
    return Calling(lambda unit, box: pack(unit.linear(unpack(box))), lambda unit, _, x: unpack(unit(pack(x))))


class Generating(MLP):
    def generate(self, x: Tensor) -> Tensor:
        """As a language model does, it calls the model again and again, and embeds each result."""
        for _ in range(2):
            x = self.stem(x)[:, :7] + nn.functional.pad(self(x), (0, 2))
        return self.stem(x)

    def embed_and_run(self, x: Tensor) -> Tensor:
        return self(self.blocks[0](x.repeat(1, 2)[:, :11])[:, :7])


class Sampler(MLP):
    """It makes its own input, as a generator does. `inputs` are all that it is called with."""

    def __init__(self, inputs: Any) -> None:
        super().__init__(depth=1)
        self.inputs = lambda generator: inputs

    def forward(self, rows: int = 3) -> Tensor:  # type: ignore[override]
        like = self.stem.weight
        return super().forward(torch.ones(rows, 7, dtype=like.dtype, device=like.device).tril())


ROOT_INPUTS: dict[str, Any] = {"nothing": (), "a_number": (2,), "a_keyword": {"rows": 2}}


class TestCalls(FSDPTest):
    @grid(inputs=ROOT_INPUTS)
    @conforms("calls.signatures")
    def test_root_takes(self, inputs: str) -> None:
        self.start(partial(Sampler, ROOT_INPUTS[inputs])).train(2)

    @grid(signature=SIGNATURES)
    @conforms("calls.signatures")
    def test_signature(self, signature: str) -> None:
        self.start(partial(Calling, *SIGNATURES[signature]), optimizer=PLAIN_SGD).train(2)

    @conforms("calls.signatures")
    def test_one_rank_passes_no_rows(self) -> None:
        self.start(partial(Calling, linear, plainly)).train(2, rows=PerRank(lambda place: 3 * (place % 2)))

    @conforms("calls.signatures")
    def test_units_without_parameters(self) -> None:
        def model() -> MLP:
            plain = MLP(depth=2)
            for position in (0, 2, 4):
                plain.blocks.insert(position, nn.Tanh())
            return plain

        trial = self.start(model, units=[f"blocks.{position}" for position in range(5)])
        trial.train(2)
        trial.evaluate()

    @grid(box=BOXES)
    @conforms("calls.container-classes")
    @in_every_setup()
    def test_container(self, box: str) -> None:
        self.start(partial(boxing, *BOXES[box])).train(1)

    @conforms("calls.objects")
    def test_tensors_in_a_plain_object(self, trigger: bool) -> None:
        self.start(lambda: boxing(Cache, hidden_of) if trigger else Calling(linear, plainly)).train(2)

    @grid(part=("whole", "slice"))
    @conforms("calls.returned-parameters")
    def test_unit_returns_its_weight(self, part: str, trigger: bool) -> None:
        def body(unit: Unit) -> Tensor:
            weight = unit.weight if part == "whole" else unit.weight[1:]
            return weight if trigger else weight.clone()

        model = partial(Calling, body, lambda unit, _, x: nn.functional.linear(x, (w := unit())) @ w)
        self.start(model, optimizer=PLAIN_SGD).train(2)

    @grid(callee=NESTINGS)
    @conforms("calls.nested")
    def test_unit_calls(self, callee: str, trigger: bool) -> None:
        self.start(partial(Calling, *(NESTINGS[callee] if trigger else (linear, plainly)))).train(2)

    @conforms("calls.nested")
    def test_method_calls_the_model(self, trigger: bool) -> None:
        trial = self.start(Generating, forward_methods=("generate",))
        trial.evaluate(method="generate" if trigger else None)
        trial.train(2, method="generate" if trigger else None)

    @grid(first=("unit", "root"))
    @conforms("calls.without-the-root")
    def test_unit_is_called_before_the_root(self, first: str, trigger: bool) -> None:
        trial = self.start(Generating, through=FullyShard())
        trial.train(1 if first == "root" else 0)
        trial.train(2, method="embed_and_run" if trigger else None)
