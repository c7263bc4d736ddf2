"""One step of an optimizer, as the plain data that the invariants read."""

import os
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fsdp_conformance.check.rank.host_copies import digest, has_values, read
from fsdp_conformance.check.rank.loop import Loop, Stepping, as_float, held_by
from fsdp_conformance.check.rank.models import Models, largest_unit, plain_name
from fsdp_conformance.check.rank.snapshots import Snapshot
from fsdp_conformance.check.records import Costs, PieceStep
from fsdp_conformance.observe.memory import local_piece


def describe_pieces(loop: Loop, stepping: Stepping, snapshot: Snapshot) -> dict[str, PieceStep]:
    pieces = loop.layout.pieces()
    units = loop.models.unit_of({name: piece.numel for name, (_, piece) in pieces.items()})
    groups = [group for member in stepping.members for group in member.param_groups]
    rates = {id(parameter): group.get("lr", 0) for group in groups for parameter in group["params"]}

    def describe(name: str, before: Tensor) -> PieceStep:
        raw, used, after = (snapshot.raw or {}).get(name), snapshot.used.get(name), snapshot.after[name]
        has_gradient = used is not None and bool(used.any())
        return PieceStep(
            pieces[name][1].place,
            digest(before),
            digest(after),
            raw_gradient="" if raw is None else digest(raw),
            used_gradient="" if used is None else digest(used),
            gradient_factor=None if raw is None or used is None else _factor(raw, used),
            is_managed=name in units and name not in loop.loose,
            has_gradient=has_gradient,
            was_cleared=not has_gradient and raw is not None and bool(raw.any()),
            was_finite=_is_finite(before),
            is_finite=_is_finite(after),
            dtype=str(before.dtype).removeprefix("torch."),
            learning_rate=as_float(rates[id(pieces[name][0])]),
        )

    return {name: describe(name, before) for name, before in snapshot.before.items() if len(before)}


def describe_costs(loop: Loop, stepping: Stepping, peak: int, traffic: dict[str, int]) -> Costs:
    def device_bytes(tensors: Iterable[object]) -> int:
        local = (local_piece(tensor) for tensor in tensors if isinstance(tensor, Tensor))
        return sum(
            each.numel() * each.element_size() for each in local if each.device.type == loop.job.device
        )

    parameters = loop.layout.parameters()
    sizes = {name: piece.numel for name, (_, piece) in loop.layout.pieces().items() if name not in loop.loose}
    state = {id(v): v for member in stepping.members for v in tree_leaves(list(member.state.values()))}
    return Costs(
        peak,
        device_bytes(parameters),
        device_bytes(parameter.grad for parameter in parameters if parameter.is_leaf),
        device_bytes(state.values()),
        traffic,
        largest_unit(sizes, loop.models.unit_of(sizes)),
    )


def awaiting_step(loop: Loop) -> list[str]:
    waiting = (
        each
        for optimizer in loop.optimizers()
        if not loop.has_stepped(optimizer)
        for each in held_by(optimizer)
    )
    return [piece.name for parameter in waiting for piece in loop.layout.pieces_of(parameter)]


def devices_in_use(loop: Loop) -> frozenset[tuple[str, int]]:
    """A simulated device belongs to its process, so which one it stands for follows from the launch."""
    numbering = f"{os.getenv('GROUP_RANK')} {os.getenv('CUDA_VISIBLE_DEVICES', '')}"
    if getattr(loop.job.line, "has_virtual_local_rank", False):
        numbering += f" {loop.rank}"
    on_device = (each for each in loop.layout.parameters() if each.device.type != "cpu")
    return frozenset((numbering, each.device.index) for each in on_device)


def buffers_of(models: Models) -> dict[str, Tensor]:
    return {
        plain_name(prefix, name): read(buffer)
        for prefix, root in models.roots().items()
        for name, buffer in root.named_buffers()
        if has_values(buffer) and buffer.numel()
    }


def _is_finite(values: Tensor) -> bool:
    return values.element_size() < 2 or bool(values.isfinite().all())


def _factor(raw: Tensor, used: Tensor) -> float | None:
    if not raw.is_floating_point() or raw.shape != used.shape or int(raw.count_nonzero()) < 2:
        return None
    before, after = raw.double(), used.double()
    factor = float(after.dot(before) / before.dot(before))
    rounding = 4 * torch.finfo(used.dtype).eps * float(after.norm())
    return factor if float((after - factor * before).norm()) <= rounding else None
