"""The model of a program: a stem, three parts and a head, with the traits that the program chose."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fsdp_conformance.models import Block
from fsdp_conformance.oracle.batch import map_tensors
from fsdp_conformance.oracle.parallel_layers import GroupedExperts, gather_over
from fsdp_conformance.oracle.workload import Model, floats, named_tensors, tokens
from fsdp_conformance.programs.program import Program

PARTS = 3
_ROWS = 12


@dataclass
class Output:
    hidden: Tensor
    label: str = "no tensor"


class Extra(nn.Module):
    """One small parameter, or buffers that are the same on all ranks."""

    gain: Tensor
    offset: Tensor

    def __init__(self, kind: str, width: int) -> None:
        super().__init__()
        if kind == "buffers":
            self.register_buffer("gain", torch.empty(width))
        else:
            self.gain = nn.Parameter(torch.empty(() if kind == "scalar" else (1,)))
        self.register_buffer("offset", torch.empty(width), persistent=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.gain.fill_(0.75)
        self.offset.copy_(torch.arange(len(self.offset)) / 16)

    def forward(self, x: Tensor) -> Tensor:
        # A lone parameter's gradient is one long sum that mostly cancels, so at full strength its rounding
        # is a matter of luck, which no other element averages out.
        gain = self.gain if self.gain.numel() > 1 else 0.75 + self.gain / 32
        return x * gain.to(x.dtype) + self.offset.to(x.dtype)


class Part(nn.Module):
    def __init__(self, program: Program, width: int, hidden: int, is_middle: bool) -> None:
        super().__init__()
        self.recompute, self.signature = program["recompute"], program["signature"]
        self.mix = nn.Linear(width, width, bias=False)
        # With the usual `eps`, one row of small variance would magnify its rounding, and decide a comparison.
        self.norm = nn.LayerNorm(width, eps=0.25)
        self.inner: nn.Module = Block(width, hidden)
        extra = program["extra"] if is_middle else ""
        self.extra = (
            nn.BatchNorm1d(width) if extra == "batch_norm" else Extra(extra, width) if extra else None
        )
        self.again = nn.Linear(width, width, bias=False) if is_middle and program["tie"] == "within" else None
        has_spare = program["unused"] not in ("", "unit", "no_grad")
        self.spare = nn.Linear(width, width) if is_middle and has_spare else None
        self.experts = GroupedExperts(width) if is_middle and program["mesh"] == "experts" else None
        self.adapter = None
        if program["frozen"] == "base":
            self.adapter = nn.Sequential(nn.Linear(width, 4, bias=False), nn.Linear(4, width, bias=False))
        if self.again is not None:
            self.again.weight = self.mix.weight

    def forward(self, x: Tensor, uses_spare: bool = False, notes: Any = None) -> Any:
        if self.signature == "changed_input":
            x.mul_(0.75)
        if self.signature == "shared_dict":
            x = (3 * x + notes.setdefault("first", x.detach())) / 4
        x = x + self.mix(x).tanh() / 2
        if self.recompute in ("inside", "reentrant_inside") and torch.is_grad_enabled():
            x = checkpoint(self._rest, x, uses_spare, use_reentrant=self.recompute != "inside")
        else:
            x = self._rest(x, uses_spare)
        if self.signature == "view":
            return (x * 1).view(-1)
        styles: dict[str, Callable[[], Any]] = {
            "dict": lambda: {"count": 3, "halves": [x / 2, x / 2]},
            "dataclass": lambda: Output(x),
            "unused_output": lambda: (x.square(), x),
        }
        return styles.get(self.signature, lambda: x)()

    def _rest(self, x: Tensor, uses_spare: bool) -> Tensor:
        x = (x + self.inner(self.norm(x))) / 2
        for layer in (self.again, self.spare if uses_spare else None, self.experts, self.adapter):
            x = x if layer is None else x + layer(x).tanh() / 2
        return x if self.extra is None else self.extra(x)


def has_aside(program: Program) -> bool:
    """A further unit, which never runs, or runs without a graph."""
    return program["frozen"] == "teacher" or program["unused"] in ("unit", "no_grad")


class ProgramModel(Model):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.recompute, self.signature, self.splits_rows = (
            program["recompute"],
            program["signature"],
            program["mesh"] == "sequence",
        )
        sizes = random.Random(program.sizes)
        # Multiples of 4 and of 2, for sharding by columns and for tensor parallelism.
        width, ends = (4 * sizes.randint(2, 4), sizes.randint(2, 13)) if program.sizes else (8, 7)
        hidden = [2 * sizes.randint(1, 9) for _ in range(PARTS)] if program.sizes else (6, 14, 6)
        takes_tokens = program["inputs"] == "tokens"
        self.stem = nn.Embedding(ends, width) if takes_tokens else nn.Linear(ends, width)
        self.parts: Any = nn.ModuleList(
            Part(program, width, size, index == 1) for index, size in enumerate(hidden)
        )
        self.head = nn.Linear(width, ends)
        self.chunks_head = program["route"] == "chunked_head"
        self.runs_aside = program["frozen"] == "teacher" or program["unused"] == "no_grad"
        if has_aside(program):
            self.asides = nn.ModuleList([nn.Linear(width, width)])
            self.asides.requires_grad_(program["frozen"] != "teacher")
        self.context_mesh: DeviceMesh | None = None
        self.inputs = tokens(ends, _ROWS) if takes_tokens else floats(_ROWS, ends)
        if program["tie"] == "ends":
            self.stem.weight = self.head.weight
        elif program["tie"] == "across":
            self.get_submodule("parts.2.mix").weight = self.get_parameter("parts.0.mix.weight")

    def forward(self, x: Tensor, route: Sequence[int] = range(PARTS), uses_spare: bool = False) -> Tensor:
        if self.context_mesh is not None:
            x = x.chunk(self.context_mesh.size())[self.context_mesh.get_local_rank()]
        x, span = self.stem(x), 2 if self.recompute == "across" else 1
        if self.runs_aside:
            with torch.no_grad():
                hint = self.asides[0](x).tanh()
            x = x + hint.to(x.dtype) / 2
        notes: dict[str, Tensor] = {}
        for start in range(0, len(route), span):
            x = self._checkpointed(partial(self._run, route[start : start + span], uses_spare, notes), x)
        x = x.tanh()
        output = torch.cat([self.head(rows) for rows in x.chunk(2)]) if self.chunks_head else self.head(x)
        return output if self.context_mesh is None else gather_over(self.context_mesh, output)

    def other_method(self, x: Tensor, **arguments: Any) -> Tensor:
        return ProgramModel.forward(self, x, **arguments)

    def _checkpointed(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return function(x)
        if self.recompute == "offloaded":
            with torch.autograd.graph.save_on_cpu():
                return checkpoint(function, x, use_reentrant=False)
        if self.recompute == "selective":
            keeping = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
            return checkpoint(function, x, use_reentrant=False, context_fn=keeping)
        if self.recompute in ("around", "across", "reentrant"):
            return checkpoint(function, x, use_reentrant=self.recompute == "reentrant")
        return function(x)

    def _run(self, route: Sequence[int], uses_spare: bool, notes: dict[str, Tensor], x: Tensor) -> Tensor:
        for index in route:
            part, shape = self.parts[index], x.shape
            if self.signature == "keywords":
                x = part(x=x, uses_spare=uses_spare)
            else:
                x = part(x, uses_spare, notes) if self.signature == "shared_dict" else part(x, uses_spare)
            unpack: dict[str, Callable[[Any], Tensor]] = {
                "dict": lambda output: torch.add(*output["halves"]),
                "dataclass": lambda output: output.hidden,
                "unused_output": lambda output: output[1],
                "view": lambda output, shape=shape: output.mul_(0.5).view(shape),  # type: ignore[misc]
            }
            x = unpack[self.signature](x) if self.signature in unpack else x
        # With a last operator that saves a tensor, recomputation starts before the unit's backward does.
        return x.tanh() if self.recompute == "around" else x

    def split_context(self, mesh: DeviceMesh) -> None:
        self.context_mesh = mesh

    def distribute_experts(self, mesh: DeviceMesh) -> list[nn.Module]:
        self.parts[1].experts.distribute(mesh)
        return [self.parts[1].experts]

    def parallelize(self, mesh: DeviceMesh) -> None:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        def split_rows(_: nn.Module, args: Any, mesh: DeviceMesh) -> Any:
            return DTensor.from_local(args[0], mesh, [Replicate()]).redistribute(mesh, [Shard(0)])

        for part in self.parts:
            parallelize_module(part.inner.up, mesh, ColwiseParallel())
            parallelize_module(part.inner.down, mesh, RowwiseParallel())
            if self.splits_rows:  # Each rank then has only a part of the norm's gradient.
                distribute_module(
                    part.norm, mesh, input_fn=split_rows, output_fn=lambda _, out, __: out.full_tensor()
                )


def prepare(program: Program, model: Any) -> None:
    """What a user does to a finished model before sharding it."""
    for index, part in enumerate(model.parts):
        if program["hooks"] == "forward":
            part.register_forward_pre_hook(_scale_input, with_kwargs=True)
            part.register_forward_hook(lambda _, __, output: map_tensors(lambda each: each + 0.25, output))
        elif program["hooks"] == "backward":
            part.register_full_backward_pre_hook(lambda _, gradients: map_tensors(_scaled, gradients))
        elif program["hooks"] == "tensor":
            part.register_forward_hook(_scale_gradient)
        if program["recompute"] == "wrapper":
            model.parts[index] = checkpoint_wrapper(part)
        elif program["recompute"] == "wrapper_inside":
            part.inner = checkpoint_wrapper(part.inner)
        elif program["recompute"] == "composable":
            composable_checkpoint(part)


def _scaled(tensor: Tensor) -> Tensor:
    return tensor * 0.75


def _scale_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return (*map(_scaled, args[:1]), *args[1:]), map_tensors(_scaled, kwargs)


def _scale_gradient(module: nn.Module, args: object, output: object) -> None:
    for _, tensor in named_tensors(output):
        if tensor.requires_grad:
            tensor.register_hook(_scaled)
