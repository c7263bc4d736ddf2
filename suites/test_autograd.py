"""The ways in which real training loops use autograd."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fsdp_conformance import PLAIN_SGD, FSDPTest, Model, Precision, Units, conforms, floats, grid
from fsdp_conformance.models import MLP, Block, Stack


class Pair(NamedTuple):
    first: Tensor
    second: Tensor


@dataclass
class Record:
    first: Tensor
    second: Tensor
    note: str = "not a tensor"


#: kind -> (pack, unpack)
CONTAINERS: dict[str, tuple[Callable[[Tensor, Tensor], Any], Callable[[Any], Any]]] = {
    "tuple": (lambda a, b: (a, b), lambda box: box),
    "list": (lambda a, b: [a, b], lambda box: box),
    "dict": (lambda a, b: {"a": a, "b": b}, lambda box: (box["a"], box["b"])),
    "ordered_dict": (lambda a, b: OrderedDict(a=a, b=b), lambda box: box.values()),
    "named_tuple": (Pair, lambda box: (box.first, box.second)),
    "dataclass": (Record, lambda box: (box.first, box.second)),
    "nested": (
        lambda a, b: (None, a.detach().isfinite(), {"deep": [a, ("text", 3, b)]}),
        lambda box: (box[2]["deep"][0], box[2]["deep"][1][2]),
    ),
}


class Fork(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.left, self.right = nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, box: Any) -> Any:
        pack, unpack = CONTAINERS[self.kind]
        a, b = unpack(box)
        return pack(self.left(a + b).tanh(), self.right(a - b).tanh())


class Boxed(Model):
    """Units that take and return a container, positionally and by keyword. So does the root."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.first = Fork(kind)
        self.forks = nn.ModuleList([Fork(kind), Fork(kind)])
        self.inputs = lambda generator: (CONTAINERS[kind][0](*torch.randn(2, 4, 7, generator=generator)),)

    def forward(self, box: Any) -> Any:
        return self.forks[1](box=self.forks[0](self.first(box)))


class Outputs(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk, self.extra = nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        hidden = self.trunk(x).tanh()
        return {
            "detached": hidden.detach(),
            "early": hidden,
            "input": x,
            "late": self.extra(hidden),
            "again": hidden,
        }


class Choosy(Model):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(7, 7)
        self.layers = nn.ModuleList([Outputs(), Outputs()])
        self.inputs = floats(4, 7)

    def forward(self, x: Tensor, use: str) -> Tensor:
        x = self.stem(x)
        for layer in self.layers:
            outputs = layer(x)
            x = sum((outputs[key] for key in use.split("_")), 0.5 * x)
        return x


class Storing(Block):
    """Hands `store` a tensor that it does not return, made before or after its output."""

    def __init__(self, store: Callable[[Tensor], object], when: str) -> None:
        super().__init__()
        self.store, self.when = store, when
        self.router = nn.Linear(11, 3)

    def forward(self, x: Tensor) -> Tensor:
        if self.when != "after":
            self.store(self.router(x))
        output = super().forward(x)
        if self.when == "after":
            self.store(self.router(output))
        return output


class Viewing(nn.Linear):
    """Returns a view, as `nn.Linear` does for three dimensions on some releases of torch."""

    def forward(self, x: Tensor) -> Tensor:
        return (output := super().forward(x)).view_as(output)


class InPlace(Stack):
    def __init__(self, view: bool) -> None:
        super().__init__((5, 7, 11, 3))
        self.inputs = floats(2, 3, 5) if view else floats(6, 5)
        for layer in self.layers if view else ():
            layer.__class__ = Viewing

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x).mul_(0.5).add_(0.25)
        return x


class LoneLinear(Viewing, Model):
    def __init__(self) -> None:
        super().__init__(5, 7)
        self.inputs = floats(2, 3, 5)
        self.loss = lambda output, phase: Model.loss(output.add_(1), phase)


class Encoder(MLP):
    def encode(self, x: Tensor) -> Tensor:
        return self.blocks[0](self.stem(x))


def halve_gradient(module: nn.Module, args: Any, output: Tensor) -> None:
    output.register_hook(lambda gradient: gradient / 2)


#: Each changes the result, so one that runs twice or never shows in the numbers.
HOOKS: dict[str, Callable[[Any], object]] = {
    "forward_pre": lambda module: module.register_forward_pre_hook(lambda _, args: (args[0] * 0.75,)),
    "forward": lambda module: module.register_forward_hook(lambda _, args, output: output * 0.75),
    "backward_pre": lambda module: module.register_full_backward_pre_hook(
        lambda _, grads: (grads[0] * 0.75,)
    ),
    "backward": lambda module: module.register_full_backward_hook(
        lambda _, inputs, outputs: tuple(None if gradient is None else gradient * 0.75 for gradient in inputs)
    ),
    "tensor": lambda module: module.register_forward_hook(halve_gradient),
}


class TestAutograd(FSDPTest):
    @grid(kind=CONTAINERS)
    @conforms("precision.inputs")
    def test_inputs_in_containers_are_cast(self, kind: str) -> None:
        self.drive(lambda: Boxed(kind), precision=Precision(torch.bfloat16), raw_inputs=True).train(1)

    @grid(kind=CONTAINERS)
    @conforms("autograd.containers")
    def test_containers(self, kind: str) -> None:
        self.start(lambda: Boxed(kind)).train(2)

    @grid(use=("early", "late", "input_late", "detached_again", "early_again_late"))
    @conforms("autograd.partial-outputs")
    def test_only_some_outputs_are_used(self, use: str) -> None:
        self.start(Choosy, optimizer=PLAIN_SGD).train(2, use=use)

    @conforms("autograd.partial-outputs")
    def test_loss_uses_one_output_of_the_root(self) -> None:
        trial = self.start(lambda: Boxed("tuple"), optimizer=PLAIN_SGD)
        trial.train(2, loss=lambda output, phase: Model.loss(output[1], phase))

    @grid(when=("before", "after", "instead"), reshard=(True, False))
    @conforms("autograd.side-outputs")
    def test_loss_uses_a_stored_tensor(self, when: str, reshard: bool, trigger: bool) -> None:
        stored: list[Tensor] = []  # The oracles' forwards and losses come between the model's two.

        def model() -> MLP:
            plain = MLP(depth=1)
            plain.blocks.append(Storing(lambda tensor: stored.append(tensor), when) if trigger else Block())
            return plain

        def loss(output: Tensor, phase: float) -> Tensor:
            return Model.loss((stored.pop(), None if when == "instead" else output), phase)

        trial = self.start(model, reshard_after_forward=reshard, optimizer=PLAIN_SGD)
        trial.train(2, loss=loss if trigger else None)

    @grid(frozen=(False, True))
    @conforms("autograd.input-gradients")
    def test_input_gradients(self, frozen: bool) -> None:
        trial = self.start(MLP, frozen=("stem", "head", "blocks.0") if frozen else ())
        for _ in range(2):
            forward = trial.forward(input_grad=True)
            trial.backward(forward)
            trial.check_input_gradients(forward)
            trial.step()
        trial.check_weights()

    @grid(units=(Units.ROOT, Units.NESTED), reshard=(True, False))
    @conforms("autograd.joint-backward")
    def test_forwards_share_a_backward(self, units: Units, reshard: bool) -> None:
        trial = self.start(MLP, units=units, reshard_after_forward=reshard)
        for count in (2, 3):
            trial.backward(*(trial.forward() for _ in range(count)))
            trial.step()
        trial.check_weights()

    @grid(order=("same", "reversed"))
    @conforms("autograd.separate-backwards")
    def test_forwards_then_their_backwards(self, order: str) -> None:
        trial = self.start(MLP)
        for _ in range(2):
            first, second = [trial.forward(), trial.forward()][:: 1 if order == "same" else -1]
            trial.backward(first, last=False)
            trial.backward(second)
            trial.step()
        trial.check_weights()

    @grid(reshard=(True, False))
    @conforms("autograd.retained-graph")
    def test_retained_graph(self, reshard: bool) -> None:
        trial = self.start(MLP, reshard_after_forward=reshard)
        for _ in range(2):
            forward = trial.forward()
            trial.backward(forward, retain_graph=True, last=False)
            trial.backward(forward)
            trial.step()
        trial.check_weights()

    @grid(order=("first", "second"))
    @conforms("autograd.grad")
    def test_loss_uses_the_inputs_gradient(self, order: str, trigger: bool) -> None:
        inputs: list[Tensor] = []  # The oracles' forwards and losses come between the model's two.

        def remember(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            inputs.append(args[0].detach().requires_grad_())
            return inputs[-1]

        def loss(output: Tensor, phase: float) -> Tensor:
            (slope,) = torch.autograd.grad(
                output.sum(), inputs.pop(), retain_graph=True, create_graph=order == "second"
            )
            return Model.loss((output, slope * output[:, :1]), phase)

        trial = self.start(MLP, prepare=lambda model: model.stem.register_forward_pre_hook(remember))
        trial.train(2, loss=loss if trigger else None)

    @grid(view=(False, True))
    @conforms("autograd.in-place")
    def test_in_place_on_a_units_output(self, view: bool) -> None:
        self.start(lambda: InPlace(view)).train(2)

    @conforms("autograd.in-place")
    def test_in_place_on_the_roots_view(self) -> None:
        self.start(LoneLinear).train(2)

    @grid(hook=HOOKS)
    @conforms("autograd.hooks")
    def test_users_hooks(self, hook: str) -> None:
        def add_hooks(model: nn.Module) -> None:
            for name in ("blocks.1", "blocks.2.down", "head"):
                HOOKS[hook](model.get_submodule(name))

        self.start(MLP, prepare=add_hooks).train(2)

    @conforms("autograd.parameter-hooks")
    def test_post_accumulate_hooks(self) -> None:
        drive = self.drive(MLP)
        parameters = [p for group in drive.sharded.optimizer.param_groups for p in group["params"]]
        seen: list[list[Any]] = [[] for _ in parameters]
        for parameter, calls in zip(parameters, seen, strict=True):
            parameter.register_post_accumulate_grad_hook(lambda p, calls=calls: calls.append(p.grad.clone()))
        for step in (1, 2):
            drive.accumulate()
            self.assertEqual([len(calls) for calls in seen], [step] * len(seen), "calls for each parameter")
            self.assertTrue(
                all(torch.equal(calls[-1], p.grad) for p, calls in zip(parameters, seen, strict=True))
            )
            drive.step()

    @grid(first=("method", "forward"))
    @conforms("autograd.methods")
    def test_method_other_than_forward(self, first: str) -> None:
        trial = self.start(Encoder, forward_methods=("encode",), optimizer=PLAIN_SGD)
        for method in ("encode", None)[:: 1 if first == "method" else -1]:
            trial.train(2, method=method)
        trial.evaluate(method="encode")
