"""Models that are sharded in another way than all at once, after they were built."""

import copy
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from fsdp_conformance import FSDPTest, Precision, conforms, for_pytorchs_engines, grid, needs_api
from fsdp_conformance.models import MLP, Buffered


class TestConstruction(FSDPTest):
    def mesh(self, name: str = "shard") -> DeviceMesh:
        return init_device_mesh(self.device.type, (self.world_size,), mesh_dim_names=(name,))

    @conforms("construction.piecewise")
    def test_each_block_is_sharded_as_it_is_built(self) -> None:
        """Its first parameters are freed at once, so that the next block's get their addresses."""

        def shard(model: Any) -> nn.Module:
            mesh, originals = self.mesh(), list(model.blocks)
            for index, block in enumerate(originals):
                model.blocks[index] = self.api.fully_shard(copy.deepcopy(block), mesh=mesh)
            return self.api.fully_shard(model, mesh=mesh)

        self.start_wrapped(lambda: MLP(depth=8), shard).train(1)

    @grid(given_mesh=(False, True), world_size=(3,))
    @conforms("construction.piecewise")
    def test_sharded_while_the_default_device_is_meta(self, given_mesh: bool) -> None:
        def shard(plain: Any) -> nn.Module:
            mesh = self.mesh()
            with torch.device("meta"):
                model = Buffered()
                for unit in (*model.blocks, model):
                    self.api.fully_shard(unit, mesh=mesh if given_mesh else None)
            model.to_empty(device=self.device)
            for name, buffer in model.named_buffers():
                buffer.copy_(plain.get_buffer(name))
            for name, parameter in model.named_parameters():
                own: Any = distribute_tensor(plain.get_parameter(name).detach(), mesh, [Shard(0)])
                parameter.detach().to_local().copy_(own.to_local())  # type: ignore[attr-defined]
            return model

        self.start_wrapped(Buffered, shard).train(2)

    @grid(change=("replaced", "added", "removed"))
    @conforms("construction.piecewise")
    def test_unit_changes_after_the_root_was_sharded(self, change: str) -> None:
        def shard(model: Any) -> nn.Module:
            mesh, last = self.mesh(), model.blocks.pop(2)
            if change != "added":
                model.blocks.append(copy.deepcopy(last))
            if change == "removed":
                model.blocks.insert(2, last)
            for unit in (*model.blocks, model):
                self.api.fully_shard(unit, mesh=mesh)
            if change != "added":
                del model.blocks[-1]
            if change != "removed":
                model.blocks.append(self.api.fully_shard(last, mesh=mesh))
            return model

        self.start_wrapped(MLP, shard).train(2)

    @grid(replicated=("all", "root", "block"), low=(False, True), world_size=(1, 2))
    @conforms("unit_settings.own")
    @for_pytorchs_engines()
    @needs_api("DataParallelMeshDims")  # Earlier releases take only a mesh of two dimensions.
    def test_replicate(self, replicated: str, low: bool) -> None:
        from torch.distributed._composable.replicate_with_fsdp import replicate

        dtype = torch.bfloat16 if low else None

        def shard(model: Any) -> nn.Module:
            chosen = {"all": [*model.blocks, model], "root": [model], "block": [model.blocks[1]]}[replicated]
            meshes, policy = (self.mesh(), self.mesh("replicate")), self.api.MixedPrecisionPolicy(dtype)
            for unit in (*model.blocks, model):
                apply: Any = replicate if unit in chosen else self.api.fully_shard
                apply(unit, mesh=meshes[unit in chosen], mp_policy=policy)
            return model

        trial = self.start_wrapped(MLP, shard, precision=Precision(dtype))
        trial.train(1, syncs=(True, True))
        trial.evaluate()
        trial.train(1)
