"""Collectives follow NCCL's rules, across real processes."""

import math
import threading

import pytest
import torch
import torch.distributed as dist
from sim_process import on_sim
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh

from fsdp_conformance import Change, sim, torch_has
from fsdp_conformance.observe import collectives
from fsdp_conformance.observe.collectives import TRACE, install_trace
from fsdp_conformance.sim import transport


def on_device(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="sim")


@on_sim(ranks=3)
def test_reductions():
    rank = dist.get_rank()
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        premul = [dist._make_nccl_premul_sum(factor) for factor in (0.5, on_device([0.25], dtype))]
        is_sound = dtype != torch.bfloat16 or torch_has(Change.BFLOAT16_PREMUL_SUM)
        scaled = [(premul[0], 9), (premul[1], 4.5)] if is_sound else [(premul[0], 0)]
        for op, expected in ((dist.ReduceOp.AVG, 6), (dist.ReduceOp.MAX, 9), *scaled):
            whole, part = on_device([3 * rank + 3] * 3, dtype), on_device([0], dtype)
            dist.reduce_scatter_tensor(part, whole, op)
            assert whole.tolist() == [3 * rank + 3] * 3
            dist.all_reduce(whole, op)
            assert part.tolist() + whole.tolist() == [expected] * 4
    dist.all_reduce(large := on_device([60000], torch.float16), dist.ReduceOp.AVG)
    assert large.item() == pytest.approx(60000, rel=1e-3)
    for size in (1, 1 << 20):  # small and large tensors take different ways
        dist.all_reduce(extreme := on_device([math.nan, -2, -1][rank]).repeat(size), dist.ReduceOp.MAX)
        assert extreme.unique().tolist() == [-1]
        dist.all_reduce(lost := on_device([math.nan]).repeat(size), dist.ReduceOp.MIN)
        assert lost.isnan().all()
    dist.all_reduce(flags := on_device([rank > 0, False], torch.bool))
    assert flags.tolist() == [True, False]
    dist.reduce(value := on_device([rank]), dst=1)
    assert value.item() == [0, 3, 2][rank]


@on_sim(ranks=3)
def test_uneven_parts():
    rank = dist.get_rank()
    parts = [on_device([-1] * size) for size in range(3)]
    dist.all_gather(parts, on_device([rank] * rank))
    assert [part.tolist() for part in parts] == [[], [1], [2, 2]]
    dist.reduce_scatter(mine := on_device([0] * rank), parts)
    assert mine.tolist() == [3 * rank] * rank
    dist.all_to_all(parts, [on_device([10 * rank + peer] * rank) for peer in range(3)])
    assert [part.tolist() for part in parts] == [[], [10 + rank], [20 + rank] * 2]


@on_sim(ranks=2)
def test_moving_data():
    rank = dist.get_rank()
    mine = on_device([rank])
    dist.all_gather_into_tensor(stacked := on_device([[9, 9]]), mine)
    dist.all_to_all_single(swapped := on_device([9, 9]), on_device([rank, rank + 2]))
    dist.broadcast(shared := mine.clone(), src=1)
    dist.scatter(dealt := on_device([9]), [mine + 5, mine + 6] if rank == 0 else None)
    dist.gather(mine, gathered := [on_device([9]), on_device([9])] if rank == 0 else None)
    dist.all_gather_object(objects := [None, None], rank)
    assert (stacked.tolist(), swapped.tolist()) == ([[0, 1]], [2 * rank, 2 * rank + 1])
    assert (shared.item(), dealt.item(), objects) == (1, 5 + rank, [0, 1])
    assert rank == 1 or torch.cat(gathered).tolist() == [0, 1]
    for work in [dist.isend(mine, 1 - rank), dist.irecv(received := on_device([9]), 1 - rank)]:
        work.wait()
    assert received.item() == 1 - rank


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="older torch")
@on_sim(ranks=3)
def test_gather_into_one_tensor():
    rank = dist.get_rank()
    install_trace()
    with TRACE.window() as seen, sim.record_races() as report:
        gathered = on_device([[9, 9]] * 3, torch.bfloat16) if rank == 1 else None
        dist.gather_single(on_device([rank, 5], torch.bfloat16), gathered, dst=1, async_op=True).wait()
        assert rank != 1 or gathered.tolist() == [[0, 5], [1, 5], [2, 5]]
    assert ([collective.kind for collective in seen], report.races) == (["gather"], [])


def test_every_collective_of_this_release_is_traced_and_carried():
    names = {
        schema.name.removeprefix("c10d::")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("c10d::")
    }
    # One is local, and NCCL has neither of the other two.
    names -= {"check_for_nan", "monitored_barrier_", "recv_any_source_"}
    assert names == set(transport.OPERATORS) <= set(collectives._OPERATORS)


@on_sim(ranks=2)
def test_coalesced_and_functional_collectives():
    rank, world = dist.get_rank(), dist.group.WORLD
    with sim.record_races() as report:
        for device in (None, torch.device("sim", rank)):
            tensors = [on_device([rank]), on_device([2, 4 * rank])]
            with dist._coalescing_manager(device=device, async_ops=True) as manager:
                for tensor in tensors:
                    dist.all_reduce(tensor, dist.ReduceOp.AVG)
            manager.wait()
            assert torch.cat(tensors).tolist() == [0.5, 2, 2]
        gathered = functional.all_gather_tensor(on_device([rank]), 0, world)
        assert functional.reduce_scatter_tensor(gathered + 1, "avg", 0, world).tolist() == [rank + 1]
    assert report.races == []


@on_sim(ranks=2)
def test_what_nccl_rejects():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2))
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(on_device([1, 2, 3])[::2])
    with pytest.raises(ValueError, match="one sim device"):
        dist.all_gather_into_tensor(torch.ones(2), on_device([1]))
    with pytest.raises(ValueError, match="world_size times"):
        dist.all_gather_into_tensor(on_device([1, 2, 3]), on_device([1]))
    with pytest.raises(TypeError, match="same type"):
        dist.reduce_scatter_tensor(on_device([1], torch.bfloat16), on_device([1, 2]))
    with pytest.raises(ValueError, match="BAND"):
        dist.all_reduce(on_device([1], torch.int32), dist.ReduceOp.BAND)


@on_sim(ranks=2)
def test_groups_with_gloo_take_both_devices():
    for backend in ("gloo", f"cpu:gloo,sim:{sim.BACKEND}"):
        group = dist.new_group(backend=backend)
        for tensor in (torch.ones(1), on_device([1])):
            dist.all_reduce(tensor, group=group)
            assert tensor.item() == 2
        dist.barrier(group)


@on_sim(ranks=2, backend=None)
def test_default_backend_and_mesh():
    mesh = init_device_mesh("sim", (2, 1))
    dist.all_reduce(tensor := on_device([1]), group=mesh.get_group(0))
    assert tensor.item() == 2
    assert dist.get_backend_config() == f"sim:{sim.BACKEND}"


@on_sim(ranks=2)
def test_collective_passes_the_dispatcher_once():
    calls = []

    def count(keys, *args):
        calls.append(1)
        return torch.ops.c10d.allreduce_.default.redispatch(
            keys.remove(torch.DispatchKey.BackendSelect), *args
        )

    library = torch.library.Library("c10d", "IMPL")
    library.impl("allreduce_", count, "BackendSelect", with_keyset=True)
    dist.all_reduce(on_device([1]))
    dist.reduce_scatter_tensor(on_device([1]), on_device([1, 2]))
    assert len(calls) == 1


@on_sim(ranks=2)
def test_sync_batch_norm_matches_one_large_batch():
    batch, weights = torch.randn(2, 5, 3, 4, dtype=torch.float64)
    rows = slice(0, 2) if dist.get_rank() == 0 else slice(2, 5)

    def run(layer, x, weights):
        torch.nn.init.constant_(layer.weight, 2)
        output = layer(x.requires_grad_())
        (output * weights).sum().backward()
        return [output, x.grad], [layer.weight.grad, layer.bias.grad], [layer.running_mean, layer.running_var]

    by_row, summed, shared = run(torch.nn.BatchNorm1d(3).double(), batch.clone(), weights)
    actual = run(torch.nn.SyncBatchNorm(3).double().to("sim"), batch[rows].to("sim"), weights[rows].to("sim"))
    for gradient in actual[1]:
        dist.all_reduce(gradient)
    torch.testing.assert_close(actual, ([x[rows] for x in by_row], summed, shared), check_device=False)


def shard_and_step(world_size):
    model = torch.nn.Linear(4, 8, bias=False, device="sim")
    dist.fsdp.fully_shard(model, mesh=init_device_mesh("sim", (world_size,)))
    model(torch.full((1, 4), float(dist.get_rank()), device="sim")).sum().backward()
    return model.weight.grad.to_local()


@on_sim
def test_fake_process_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    assert shard_and_step(4).shape == (2, 4)


@on_sim
def test_threaded_ranks():
    from torch.testing._internal.distributed import multi_threaded_pg

    multi_threaded_pg._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    store, gradients = dist.HashStore(), {}

    def run(rank):
        torch.sim.set_device(rank)
        dist.init_process_group("threaded", store=store, rank=rank, world_size=2)
        with torch.autograd.set_multithreading_enabled(False):
            gradients[rank] = shard_and_step(2).unique().tolist()

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(15)
    assert gradients == {0: [0.5], 1: [0.5]}


@pytest.mark.parametrize("backend", [None, sim.BACKEND, f"cpu:gloo,sim:{sim.BACKEND}"])
@on_sim
def test_group_bound_to_a_device(backend):
    device = torch.device("sim", 1)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    for group in (init_device_mesh("sim", (1, 1)).get_group(1), dist.new_group([0])):
        dist.all_reduce(tensor := torch.ones(1, device=device), group=group)
        dist.barrier(group)
        assert tensor.item() == 1
    dist.destroy_process_group()


@on_sim(ranks=2, backend=None)
def test_distributed_data_parallel_averages_without_a_race():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, device="sim"))
    batch = on_device([[dist.get_rank()]])
    with sim.record_races() as report:
        for _ in range(3):
            model(batch).sum().backward()
    assert (model.module.weight.grad.item(), report.races) == (1.5, [])


@on_sim(ranks=2)
def test_the_integers_that_nccl_lacks_are_rejected():
    for dtype in (torch.int16, torch.uint16, torch.uint32):
        with pytest.raises(TypeError, match="not supported for NCCL"):
            dist.broadcast(torch.empty(2, dtype=dtype, device="sim"), 0)


@on_sim(ranks=2)
def test_one_communicator_keeps_its_order_across_streams():
    side, value = torch.sim.Stream(), on_device([1.0])
    for group, is_ordered in ((None, True), (dist.new_group(), False)):
        with sim.record_races() as report:
            dist.all_reduce(value)
            with side:
                dist.all_reduce(value, group=group)
        assert bool(report.races) != is_ordered
