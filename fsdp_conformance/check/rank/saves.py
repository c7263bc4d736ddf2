"""Sees the script write its weights, and whether a file gets one rank's shards in place of the tensors."""

import functools
import glob
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor

from fsdp_conformance.check.journal import Preempted
from fsdp_conformance.check.rank import lines
from fsdp_conformance.check.rank.host_copies import has_values, read
from fsdp_conformance.check.rank.loop import Loop
from fsdp_conformance.check.rank.restarts import absolute, checkpoint_folder
from fsdp_conformance.check.rank.samples import Sampler
from fsdp_conformance.check.records import Saved
from fsdp_conformance.check.rules import Rule
from fsdp_conformance.imports.patching import intercept, when_imported
from fsdp_conformance.observe.memory import local_piece

#: The names of the arguments that hold the data and the file, in their order.
_TORCH, _SAFETENSORS, _PICKLE = ("obj", "f"), ("tensors", "filename"), ("obj", "file")
_CHECKPOINT_CODE = os.path.dirname(dcp.__file__)
_DEEPEST = 8


class Saves:
    def __init__(self, loop: Loop, sampler: Sampler) -> None:
        self._loop, self._sampler = loop, sampler

    def install(self) -> None:
        self._watch(torch, "save", "torch.save", _TORCH)
        self._watch(pickle, "dump", "pickle.dump", _PICKLE)
        for name in ("save", "savez", "savez_compressed"):
            intercept(numpy, name, self._save_arrays)
        for name in ("save_file", "save"):
            watch = functools.partial(
                self._watch, name=name, label=f"safetensors.{name}", arguments=_SAFETENSORS
            )
            for module in ("safetensors.torch", "safetensors.numpy"):
                when_imported(module, watch)
        # Every way into a distributed checkpoint ends here, or starts another process from there.
        intercept(dcp.state_dict_saver, "_save_state_dict", self._save_checkpoint)
        for owner in (dcp, dcp.state_dict_saver):
            intercept(owner, "async_save", self._save_checkpoint)

    def _watch(self, owner: Any, name: str, label: str, arguments: tuple[str, str]) -> None:
        def save(call: "functools.partial[Any]", *args: Any) -> Any:
            given = dict(zip(arguments, args, strict=False)) | call.keywords
            file = given.get(arguments[1])
            has_weights = self._note(label, given.get(arguments[0], given.get("tensor_dict")), file)
            result = call()
            if has_weights and self._is_to_be_cut() and os.path.isfile(path := absolute(file)):
                getattr(file, "flush", int)()
                self._cut_short([path])
            return result

        intercept(owner, name, save)

    def _save_arrays(self, call: "functools.partial[Any]", file: Any = None, *arrays: Any) -> Any:
        self._note(f"numpy.{call.func.__name__}", [*arrays, *call.keywords.values()], file)
        return call()

    def _save_checkpoint(self, call: "functools.partial[Any]", *args: Any) -> Any:
        """A distributed checkpoint takes plain tensors for replicated, and keeps one rank's."""
        state = call.keywords.get("state_dict", args[0] if args else None)
        if self._loop.models.calls and (groups := list(_tensor_groups(state))):
            plain = [[each for each in group if not _knows_its_place(each)] for group in groups]
            is_collective = not (
                call.keywords.get("no_dist") or call.keywords.get("use_collectives") is False
            )
            label = "torch.distributed.checkpoint.save" if is_collective and self._holds_shards(plain) else ""
            self._send("a distributed checkpoint", label)
            folder = checkpoint_folder(call, args)
            self._export(state, folder, is_distributed=True)
            if self._is_to_be_cut():
                # Its metadata is written last, once all ranks have written their data.
                dcp.FileSystemWriter.finish = lambda *_, **__: self._cut_short(  # type: ignore[method-assign]
                    glob.glob(os.path.join(glob.escape(folder), "*.distcp"))
                )
        return call()

    def _export(self, data: Any, path: str, *, is_distributed: bool) -> None:
        with self._loop.observing(Rule.EXPORTS, Rule.RESUME):
            self._loop.send(self._sampler.describe(data, path, is_distributed=is_distributed))

    def _is_to_be_cut(self) -> bool:
        leg = self._loop.job.leg
        return leg is not None and leg.cuts_save and self._loop.step == leg.stop_before

    def _cut_short(self, paths: list[str]) -> NoReturn:
        for path in paths:
            os.truncate(path, os.path.getsize(path) // 2)
        self._loop.send(Preempted())
        self._loop.stop()

    def _note(self, label: str, data: Any, file: Any) -> bool:
        """Returns whether `data` has weights."""
        if not self._loop.models.calls or any(
            frame.f_code.co_filename.startswith(_CHECKPOINT_CODE) for frame in lines.frames()
        ):
            return False
        groups = list(_tensor_groups(data))
        path = absolute(file)
        if path or self._holds_weights(groups):
            self._export(data, path, is_distributed=False)
        if self._holds_shards(groups):
            self._send(path, label)
        elif self._holds_weights(groups):
            self._send(path, "")
        else:
            return False
        return True

    def _send(self, path: str, shards_given_to: str) -> None:
        self._loop.send(Saved(path, self._loop.step, lines.current_line(), shards_given_to))

    def _holds_weights(self, groups: list[list[Tensor]]) -> bool:
        """A file of arguments or of random state is no evidence of a save."""
        shapes = {piece.numel for _, piece in self._loop.layout.pieces().values()}
        return any(each.is_floating_point() and each.numel() in shapes for group in groups for each in group)

    def _holds_shards(self, groups: list[list[Tensor]]) -> bool:
        if any(_is_part(each) for group in groups for each in group):
            return True
        if not groups:
            return False
        rows, flat = list(self._shards(are_dtensors=True)), list(self._shards(are_dtensors=False))
        has_empty_shards = any(not each.numel() for each in self._loop.layout.parameters())
        addresses = {(each.data_ptr(), each.numel()) for each in (*rows, *flat)}
        for group in groups:
            plain = [t for t in group if not _knows_its_place(t) and has_values(t) and t.is_floating_point()]
            if has_empty_shards and len(plain) > 1 and not all(each.numel() for each in plain):
                return True
            if any(
                (each.data_ptr(), each.numel()) in addresses or _is_copy_of_one(each, flat) for each in plain
            ):
                return True
            # Half of a fused weight, split for export, can equal a rank's rows. The other half is there too.
            copied = sum(each.numel() for each in plain if _is_copy_of_one(each, rows))
            if 2 * copied > sum(each.numel() for each in plain):
                return True
        return False

    def _shards(self, *, are_dtensors: bool) -> Iterator[Tensor]:
        """This rank's local tensors of what is sharded: weights, and the optimizers' state for them."""
        layout = self._loop.layout
        for parameter in layout.parameters():
            if isinstance(parameter, DTensor) == are_dtensors and layout.is_sharded_now(parameter):
                states = (optimizer.state.get(parameter, {}) for optimizer in self._loop.optimizers())
                values = (parameter, *(value for state in states for value in state.values()))
                for local in (local_piece(each) for each in values if isinstance(each, Tensor)):
                    if local.ndim and local.numel() and has_values(local):
                        yield local


def _knows_its_place(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor | ShardedTensor)


def _is_part(tensor: Tensor) -> bool:
    if isinstance(tensor, ShardedTensor):
        return sum(shard.tensor.numel() for shard in tensor.local_shards()) < tensor.size().numel()
    return isinstance(tensor, DTensor) and tensor._local_tensor.numel() < tensor.numel()


def _is_copy_of_one(tensor: Tensor, shards: list[Tensor]) -> bool:
    candidates = [shard for shard in shards if shard.numel() == tensor.numel()]
    if not candidates:
        return False
    values = read(tensor)
    is_telling = bool((values != values[0]).any())  # zeros and ones are everywhere
    return is_telling and any(torch.equal(read(shard).to(values.dtype), values) for shard in candidates)


def _tensor_groups(data: Any, depth: int = 0) -> Iterator[list[Tensor]]:
    """The tensors in `data`, by the container that holds them."""
    members: Iterable[Any] = [data]
    if isinstance(data, torch.nn.Module):
        members = list(data.parameters())
    elif isinstance(data, Mapping | list | tuple):
        members = data.values() if isinstance(data, Mapping) else data
    tensors = []
    for member in members:
        if isinstance(member, numpy.ndarray) and member.dtype.kind == "f" and member.dtype.isnative:
            tensors += [torch.from_numpy(member.copy())] if member.itemsize <= 8 else []
        elif isinstance(member, Tensor):
            tensors.append(member)
        elif isinstance(member, Mapping | list | tuple | torch.nn.Module) and depth < _DEEPEST:
            yield from _tensor_groups(member, depth + 1)
    if tensors:
        yield tensors
