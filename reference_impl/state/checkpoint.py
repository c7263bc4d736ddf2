"""Sharded checkpoints through torch.distributed.checkpoint, which can load at another world size.

Format 1 has these entries:

- `model.<name>`: each entry of the unsharded model's state. Buffers are the first rank's.
- `optimizer.<name>.<key>`: each entry of the optimizer's state, if an optimizer was saved.
- `manifest`: the format number, the optimizer's parameter groups, and the keys of its state.
"""

import copy
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import Optimizer

from ..core.shard import ShardedParameter, find_shard
from ..core.tree import units_in
from .model import (
    load_pieces,
    mismatches,
    named_parameters,
    own_state,
    refuse_together,
    whole_shapes,
)
from .optimizer import (
    cpu_copy,
    is_elementwise,
    is_sharded,
    load_optimizer_pieces,
    optimizer_mismatches,
    own_optimizer_state,
    placed_like,
)
from .piece import Piece

FORMAT = 1


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Each rank writes its own shards. `process_group` must hold exactly the ranks of the model."""
    _write(folder, _entries(model, optimizer), process_group or _group_of(model))


def start_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    process_group: dist.ProcessGroup,
) -> Future[None]:
    """Copy the shards to the host, and write them in a thread while training goes on.

    `process_group` must be a gloo group that nothing else uses until the result is there.
    """
    writer = ThreadPoolExecutor(1)
    written = writer.submit(_write, folder, _entries(model, optimizer), process_group)
    writer.shutdown(wait=False)
    return written


def _entries(model: nn.Module, optimizer: Optimizer | None) -> dict[str, Any]:
    entries = {f"model.{name}": _entry(value, find_shard(value)) for name, value in own_state(model).items()}
    manifest: dict[str, Any] = {"format": FORMAT}
    if optimizer is not None:
        state, params = own_optimizer_state(model, optimizer), named_parameters(model)
        manifest["param_groups"] = state["param_groups"]
        manifest["state_keys"] = {name: list(values) for name, values in state["state"].items()}
        for name, values in state["state"].items():
            for key, value in values.items():
                shard = find_shard(params[name])
                sharded = shard is not None and is_sharded(key, value, shard)
                entries[f"optimizer.{name}.{key}"] = _entry(value, shard) if sharded else cpu_copy(value)
    return {**entries, "manifest": copy.deepcopy(manifest)}


def _write(folder: str | os.PathLike[str], entries: dict[str, Any], group: dist.ProcessGroup | None) -> None:
    dcp.save(
        entries,
        storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0),
        planner=dcp.DefaultSavePlanner(
            flatten_state_dict=False, flatten_sharded_tensors=False, dedup_save_to_lowest_rank=True
        ),
        process_group=group,
    )


def _entry(value: Any, shard: ShardedParameter | None) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    data = (shard.unwrap(value) if shard else value).detach().to("cpu", copy=True)
    return Piece(data, shard.layout) if shard else data


def _group_of(model: nn.Module) -> dist.ProcessGroup | None:
    """The one group that the model lives on; `None`, for all ranks, if it spans several."""
    units = units_in(model)
    groups = {group for unit in units for group in unit.config.topology.groups}
    groups |= {group for unit in units for shard in unit.shards for group in shard.layout.groups}
    return groups.pop() if len(groups) == 1 else None


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Each rank reads its own shards. Nothing changes until all of them have been read, on all ranks."""
    try:
        reader = _Reader(Path(folder))
        problems = reader.mismatches(model, optimizer)
        if not problems:
            pieces = reader.read_model(model)
            optimizer_pieces = {} if optimizer is None else reader.read_optimizer(model)
    except Exception as error:  # Perhaps on this rank only, and the others must hear of it.
        problems = [f"{folder} is not a readable checkpoint ({type(error).__name__}: {error})"]
    refuse_together(model, problems)
    load_pieces(model, pieces)
    if optimizer is not None:
        load_optimizer_pieces(model, optimizer, optimizer_pieces, reader.manifest["param_groups"])


class _Reader:
    """Reads without any collective, so that one rank's failure cannot leave the others waiting."""

    def __init__(self, folder: Path) -> None:
        self._files = dcp.FileSystemReader(folder)
        self._index = self._files.read_metadata()
        self._files.set_up_storage_reader(self._index, is_coordinator=False)
        self._metadata: dict[str, Any] = self._index.state_dict_metadata
        self.manifest = self._read({"manifest": None})["manifest"]

    def _shape(self, entry: str) -> torch.Size | None:
        return getattr(self._metadata[entry], "size", None)

    def mismatches(self, model: nn.Module, optimizer: Optimizer | None) -> list[str]:
        if self.manifest["format"] != FORMAT:
            return [f"it has format {self.manifest['format']}, and this release reads format {FORMAT}"]
        saved = {e.removeprefix("model."): self._shape(e) for e in self._metadata if e.startswith("model.")}
        problems = mismatches(whole_shapes(own_state(model)), saved)
        if optimizer is None:
            return problems
        if "param_groups" not in self.manifest:
            return [*problems, "it was saved without an optimizer"]
        shapes = {
            name: {key: self._shape(f"optimizer.{name}.{key}") for key in keys}
            for name, keys in self.manifest["state_keys"].items()
        }
        return problems + optimizer_mismatches(model, optimizer, self.manifest["param_groups"], shapes)

    def read_model(self, model: nn.Module) -> dict[str, Any]:
        values = self._read({f"model.{name}": find_shard(value) for name, value in own_state(model).items()})
        return {entry.removeprefix("model."): value for entry, value in values.items()}

    def read_optimizer(self, model: nn.Module) -> dict[str, Any]:
        params, state_keys = named_parameters(model), self.manifest["state_keys"]
        wanted = {}
        for name, keys in state_keys.items():
            shard = find_shard(params[name])
            for key in keys:
                entry = f"optimizer.{name}.{key}"
                sharded = shard and is_elementwise(key, self._shape(entry), shard.layout.whole_shape)
                wanted[entry] = shard if sharded else None
        values = self._read(wanted)

        def placed(name: str, entry: str) -> Any:
            shard = wanted[entry]
            return shard.wrap(values[entry]) if shard else placed_like(params[name], values[entry])

        return {
            name: {key: placed(name, f"optimizer.{name}.{key}") for key in keys}
            for name, keys in state_keys.items()
        }

    def _read(self, wanted: dict[str, ShardedParameter | None]) -> dict[str, Any]:
        """Read each entry into new CPU memory: this rank's shard of it if one is given, else all of it."""
        targets: dict[str, Any] = dict.fromkeys(wanted)
        for entry, shard in wanted.items():
            if (shape := self._shape(entry)) is not None:
                dtype = self._metadata[entry].properties.dtype
                data = torch.empty(shard.layout.shard_shape if shard else shape, dtype=dtype, device="cpu")
                targets[entry] = _entry(data, shard)
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(targets, self._index)
        self._files.read_data(planner.create_local_plan(), planner).wait()
        return {entry: value.shard if isinstance(value, Piece) else value for entry, value in targets.items()}
