"""Under the redirect, process groups look as NCCL's do, and keep the device's rules."""

import warnings

import pytest
import torch
import torch.distributed as dist
from sim_process import on_cuda
from torch.distributed.distributed_c10d import get_backend
from torch.distributed.fsdp import fully_shard

from fsdp_conformance import sim


def total(group=None, device="cuda"):
    dist.all_reduce(value := torch.tensor([dist.get_rank() + 1.0], device=device), group=group)
    return value.item()


@on_cuda(ranks=2)
def test_groups_answer_in_cudas_words():
    answers = {
        None: ("nccl", "cuda:nccl", "nccl"),
        "NCCL": ("nccl", "cuda:nccl", "nccl"),
        sim.BACKEND: ("nccl", "cuda:nccl", "nccl"),
        "cuda:nccl,cpu:gloo": ("cuda:nccl,cpu:gloo", "cuda:nccl,cpu:gloo", "nccl"),
        "CPU:GLOO,CUDA:NCCL": ("cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl", "nccl"),
        "gloo": ("gloo", "cpu:gloo,cuda:gloo", "gloo"),
        "cpu:gloo,cuda:gloo": ("cpu:gloo,cuda:gloo", "cpu:gloo,cuda:gloo", "gloo"),
    }
    for asked, expected in answers.items():
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            group = dist.new_group(backend=asked)
        assert (get_backend(group), dist.get_backend_config(group), group.name()) == expected
        assert group._get_backend(torch.device("cuda")).name() == expected[2]
        assert total(group) == 3
        if "cpu" in expected[1]:
            assert total(group, "cpu") == 3
        else:
            with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
                total(group, "cpu")


@on_cuda(ranks=2)
def test_nccls_options_are_taken():
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    assert total(dist.new_group(backend="nccl", pg_options=options)) == 3
    mesh = dist.init_device_mesh(
        "cuda", (2,), mesh_dim_names=("dp",), backend_override={"dp": ("nccl", options)}
    )
    assert mesh.device_type in {"cuda"} and total(mesh.get_group()) == 3


@pytest.mark.skipif(not hasattr(dist, "ProcessGroupNCCLLazy"), reason="this torch has one NCCL backend")
@pytest.mark.parametrize("name", ["nccl2", "nccl-lazy", "cpu:gloo,cuda:nccl2"])
@on_cuda(ranks=2)
def test_nccls_variants_are_taken(name):
    rank, device = dist.get_rank(), torch.device("cuda", dist.get_rank())
    assert total(dist.new_group(backend=name)) == 3
    dist.barrier()
    dist.destroy_process_group()
    store = dist.FileStore("second", 2)
    dist.init_process_group(name, store=store, rank=rank, world_size=2, device_id=device)
    assert (dist.group.WORLD.name(), total()) == ("nccl", 3)


@on_cuda(ranks=4)
def test_a_bound_device_allows_meshes_and_splits():
    rank, device = dist.get_rank(), torch.device("cuda", dist.get_rank())
    with pytest.raises(RuntimeError, match="device_id"):
        dist.split_group(split_ranks=[[0, 1], [2, 3]])
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group(store=dist.FileStore("second", 4), rank=rank, world_size=4, device_id=device)
    assert (dist.get_backend(), dist.group.WORLD.bound_device_id) == ("nccl", device)
    mesh = dist.init_device_mesh("cuda", (2, 2))
    assert (total(mesh.get_group(0)), total(mesh.get_group(1))) == ([4, 6, 4, 6][rank], [3, 3, 7, 7][rank])
    part = dist.split_group(split_ranks=[[0, 1, 3]])
    assert part in (None, dist.GroupMember.NON_GROUP_MEMBER) if rank == 2 else total(part) == 7
    assert total(dist.new_group([0, 1, 2, 3])) == 10


@on_cuda(ranks=2)
def test_the_barrier_still_drains_the_stream():
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    with sim.record_races() as report:
        x.add_(1)
        dist.barrier()
        with torch.cuda.stream(side):
            x.sum()
    assert report.streams >= 2 and not report.races


class ZeroesOnNccl:
    """An engine's reduce-scatter whose fault lies only in its branch for NCCL."""

    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        dist.all_reduce(input_tensor, op=op, group=group)
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])
        if dist.get_backend(group) == dist.Backend.NCCL:
            output_tensor.zero_()


@on_cuda(ranks=2)
def test_a_fault_in_an_engines_branch_for_nccl_shows():
    model = fully_shard(torch.nn.Linear(4, 4).cuda())
    model.set_custom_reduce_scatter(ZeroesOnNccl())
    model(torch.ones(4, device="cuda")).sum().backward()
    assert not model.weight.grad.full_tensor().any()
