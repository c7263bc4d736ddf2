"""Turn a module into a unit, and join it with the units inside it.

Units are made from the leaves up. Each takes the parameters that no unit inside it has taken, and
becomes the root of those units until another is made around it.
"""

from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import nn

from .config import UnitConfig
from .forward import ForwardPass
from .initialization import InitFn, broadcast, materialize
from .schedule import Schedule
from .shard import ShardedParameter, Slot, Split, find_shard
from .side_outputs import report_outputs_of
from .unit import Unit

_UNIT = "_fsdp_unit"
_FORWARD_PASS = "_fsdp_forward_pass"  # Shared by all units under one root.
_CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module"


def unit_of(module: nn.Module) -> Unit | None:
    return vars(module).get(_UNIT)


def units_in(model: nn.Module) -> list[Unit]:
    return list(dict.fromkeys(unit for module in model.modules() if (unit := unit_of(module)) is not None))


def settle(model: nn.Module) -> None:
    """Return every unit of `model` to its shards, unless a pass is running."""
    for forward_pass in {vars(module)[_FORWARD_PASS] for module in model.modules() if unit_of(module)}:
        forward_pass.settle()


def original_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _CHECKPOINT_WRAPPER)


def make_unit(
    members: Sequence[nn.Module],
    config: UnitConfig,
    *,
    split: Callable[[nn.Parameter], Split],
    ignored: Collection[torch.Tensor] = frozenset(),
    init: InitFn | None = None,
    sync: bool = False,
) -> Unit:
    """Shard `members` as one unit.

    `split` says how to shard a parameter, `init` materialises what is on the meta device, and `sync` takes
    rank 0's values.
    """
    for member in members:
        settle(member)
    modules = list(dict.fromkeys(module for member in members for module in _own_modules(member)))
    params = _free_parameter_slots(members, ignored)
    buffers = [slot for owner in modules for slot in _slots(owner._buffers, ignored)]
    originals = _initialize(modules, params + buffers, config, init, sync)
    # All are decided before any parameter changes, so that a refusal leaves the modules as they were.
    splits = [_split_of(slot, config, split) for slot in params]
    exempt = {p for p in dict.fromkeys(table[name] for table, name in params) if config.precision.exempts(p)}
    exempt_slots = [(table, name) for table, name in params if table[name] in exempt]
    owners = {id(module._parameters): module for member in members for module in member.modules()}
    slots: dict[ShardedParameter, list[Slot]] = {}
    for slot, original, chosen in zip(params, originals[: len(params)], splits, strict=True):
        slots.setdefault(_shard(slot, original, owners[id(slot[0])], config, chosen), []).append(slot)
    unit = Unit(slots, config, len(members))
    unit.uncast = {find_shard(table[name]) for table, name in exempt_slots}
    _place_buffers(unit, buffers)
    report_outputs_of(module for module in modules if module not in members)
    for member in members:
        vars(member)[_UNIT] = unit
    _become_root(members, config.device)
    return unit


def _own_modules(module: nn.Module) -> Iterator[nn.Module]:
    """`module` and what it holds outside other units, children first, as constructors initialise them."""
    for child in module.children():
        if unit_of(child) is None:
            yield from _own_modules(child)
    yield module


def _slots(table: dict, ignored: Collection[torch.Tensor]) -> list[Slot]:
    return [(table, name) for name, tensor in table.items() if tensor is not None and tensor not in ignored]


def _free_parameter_slots(roots: Sequence[nn.Module], ignored: Collection[torch.Tensor]) -> list[Slot]:
    """The slots that some path from `roots` reaches without passing a unit that has taken them."""
    free: dict[tuple[int, str], Slot] = {}

    def visit(module: nn.Module, taken: set[tuple[int, str]]) -> None:
        if (unit := unit_of(module)) is not None:
            taken = taken | {(id(table), name) for slots in unit.slots.values() for table, name in slots}
        for table, name in _slots(module._parameters, ignored):
            if (id(table), name) not in taken:
                free[id(table), name] = (table, name)
        for child in module.children():
            visit(child, taken)

    for root in roots:
        visit(root, set())
    return list(free.values())


def _initialize(
    modules: list[nn.Module], slots: list[Slot], config: UnitConfig, init: InitFn | None, sync: bool
) -> list[torch.Tensor]:
    """Return what the slots held at first."""
    topology = config.topology
    originals = [table[name] for table, name in slots]
    groups = topology.groups if sync else ()
    if any(tensor.is_meta for tensor in originals) and (init or sync):
        materialize(modules, slots, init or (lambda _: None), config.device)
        if not sync and topology.replicate_group is not None:
            groups = (topology.replicate_group,)  # Replicas must agree even if their seeds do not.
    if groups:
        tensors = dict.fromkeys(table[name] for table, name in slots)
        broadcast([tensor for tensor in tensors if not find_shard(tensor)], groups, config.device)
    return originals


def _split_of(slot: Slot, config: UnitConfig, split: Callable[[nn.Parameter], Split]) -> Split:
    table, name = slot
    if (shard := find_shard(table[name])) is None:
        return split(table[name])
    if shard.config.topology != config.topology:
        raise ValueError(f"The tied parameter {name!r} is in two units with different meshes. Give them one.")
    return Split(shard.layout)


def _shard(
    slot: Slot, original: torch.Tensor, owner: nn.Module, config: UnitConfig, split: Split
) -> ShardedParameter:
    table, name = slot
    shard = find_shard(table[name]) or ShardedParameter(table[name], owner, config, split)
    shard.mark(original)  # A later unit finds a tie through the tensor that its own module still holds.
    shard.slots.append(slot)
    shard.refill_slots()
    return shard


def _place_buffers(unit: Unit, slots: list[Slot]) -> None:
    """Buffers are never sharded or offloaded."""
    wanted = unit.config.precision.buffer_dtype
    for table, name in slots:
        buffer = table[name]
        dtype = wanted if wanted and buffer.is_floating_point() else buffer.dtype
        if dtype != buffer.dtype:
            unit.buffer_dtypes.append(((table, name), buffer.dtype))
        placed = buffer.to(buffer.device if buffer.is_meta else unit.config.device, dtype)
        if torch._has_compatible_shallow_copy_type(buffer, placed):
            buffer.data = placed  # In place, for the sake of other modules that share it.
        else:
            table[name] = placed


def _become_root(roots: Sequence[nn.Module], device: torch.device) -> None:
    modules = [(name, module) for root in roots for name, module in root.named_modules() if unit_of(module)]
    names: dict[Unit, list[str]] = {}
    for name, module in modules:
        names.setdefault(vars(module)[_UNIT], []).append(original_name(name))
    forward_pass = ForwardPass(Schedule(list(names), device))
    for _, module in modules:
        vars(module)[_FORWARD_PASS] = forward_pass
    for unit, parts in names.items():
        unit.name = ", ".join(filter(None, parts))
