"""Memory, random numbers, autocast and serialization on the device."""

import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from sim_process import on_sim
from torch import accelerator
from torch.utils.checkpoint import checkpoint

from fsdp_conformance import sim


@on_sim
def test_install_is_idempotent_and_makes_sim_the_accelerator():
    sim.install()
    assert sim.unavailable_reason() is None
    assert accelerator.current_accelerator().type == "sim"
    assert accelerator.device_count() == sim.DEVICE_COUNT


def test_install_starts_no_thread():
    script = """
import os, torch
from fsdp_conformance import sim
before = os.listdir("/proc/self/task")
sim.install()
assert set(os.listdir("/proc/self/task")) <= set(before)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_recording_without_the_device_names_the_remedy():
    with pytest.raises(RuntimeError, match=r"call sim\.install"), sim.record_races():
        pass


@on_sim
def test_memory_figures_follow_allocations():
    kept = torch.empty(100, device="sim")
    temporary = kept + kept
    elsewhere = torch.empty(7, device="sim:1"), torch.empty(9, pin_memory=True)
    assert (accelerator.memory_allocated(), accelerator.memory_allocated(1)) == (800, 28)
    del temporary, elsewhere
    assert (accelerator.memory_allocated(), accelerator.max_memory_allocated()) == (400, 800)
    accelerator.reset_peak_memory_stats()
    assert accelerator.max_memory_allocated() == 400
    torch.cat([kept, kept], out=torch.empty(0, device="sim"))
    assert (accelerator.memory_allocated(), accelerator.max_memory_allocated()) == (400, 1200)


@on_sim
def test_freed_storage_raises_and_fresh_memory_is_nan():
    tensor = torch.ones(4, device="sim")
    tensor.untyped_storage().resize_(0)
    assert accelerator.memory_allocated() == 0
    with pytest.raises(RuntimeError, match="freed"):
        tensor.sum()
    tensor.untyped_storage().resize_(16)
    assert tensor.isnan().all()
    assert tensor.set_().untyped_storage().device.type == "sim"
    assert (tensor.numel(), accelerator.memory_allocated()) == (0, 0)


@on_sim
def test_pinned_memory():
    assert torch.ones(4).pin_memory()[1:].is_pinned()
    assert not torch.ones(4).is_pinned()
    assert torch.ones(4, device="sim").to("cpu", non_blocking=True).is_pinned()


@on_sim
def test_stream_context_restores_stream_and_device():
    side = torch.sim.Stream(1)
    with torch.sim.stream(side):
        assert (torch.sim.current_stream(), torch.sim.current_device()) == (side, 1)
    assert torch.sim.current_device() == 0
    assert torch.sim.current_stream(1) == torch.sim.default_stream(1)


@on_sim
def test_random_numbers_come_from_the_device_generator():
    def draw():
        ones = torch.ones(64, device="sim")
        return torch.cat([torch.randn_like(ones), F.dropout(ones), torch.randperm(64, device="sim")])

    cpu_state, state = torch.get_rng_state(), torch.sim.get_rng_state()
    first, second = draw(), draw()
    torch.sim.set_rng_state(state)
    assert torch.equal(draw(), first)
    assert not any(map(torch.equal, first.chunk(3), second.chunk(3)))
    assert torch.equal(torch.get_rng_state(), cpu_state)
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(1, device="sim", generator=torch.Generator())


@pytest.mark.parametrize("reentrant", [False, True])
@on_sim
def test_recomputation_repeats_dropout(reentrant):
    x = torch.ones(64, device="sim", requires_grad=True)
    output = checkpoint(lambda x: F.dropout(x), x, use_reentrant=reentrant)
    output.sum().backward()
    assert torch.equal(x.grad, output)


@on_sim
def test_autocast_follows_each_policy():
    x = torch.rand(2, 2, device="sim")
    low = x.bfloat16()
    with torch.autocast("sim", torch.bfloat16):
        assert {(x @ x).dtype, F.conv1d(x, x[..., None]).dtype, low.relu().dtype} == {torch.bfloat16}
        widened = low.exp(), F.layer_norm(low, [2]), low.softmax(0), low.sum(), torch.dot(low[0], x[0])
        assert {tensor.dtype for tensor in widened} == {torch.float32}
        assert (x.double() @ x.double()).dtype == low.sum(dtype=torch.float64).dtype == torch.float64
        assert (x.cpu() @ x.cpu()).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)


@on_sim
def test_grad_scaler_skips_a_step_that_overflows():
    weight = torch.ones(2, device="sim", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler("sim", init_scale=8)
    for factor in (torch.inf, 0.5):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([0.5, 0.5], 4)


@on_sim
def test_save_and_load_keep_device_and_sharing():
    whole = torch.arange(6.0, device="sim:1")
    file = io.BytesIO()
    torch.save([whole, whole[2:]], file)
    loaded, view = torch.load(io.BytesIO(file.getvalue()))
    assert loaded.device == whole.device
    view.zero_()
    assert loaded.tolist() == [0, 1, 0, 0, 0, 0]
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[0], whole.cpu())


@on_sim(ranks=1)
def test_redirected_cuda_code_runs_on_the_device():
    sim.redirect_cuda()
    sim.redirect_cuda()
    torch.cuda.set_device("cuda:1")
    assert not torch.cuda.amp.common.amp_definitely_not_available()
    layer = torch.nn.Linear(2, 2).cuda()
    optimizer, scaler = torch.optim.Adam(layer.parameters()), torch.amp.GradScaler(init_scale=2)
    with torch.cuda.stream(torch.cuda.Stream(torch.device("cuda"))), torch.autocast("cuda"):
        assert torch.is_autocast_enabled()
        output = layer(torch.ones(2, device="cuda") + torch.ones(2).to(torch.device("cuda", 1)))
    torch.cuda.synchronize()
    scaler.scale(output.sum()).backward()
    scaler.step(optimizer)
    assert (output.is_cuda, output.device, output.dtype) == (True, torch.device("sim:1"), torch.float16)
    assert not output.cpu().is_cuda
    assert optimizer.state and torch.cuda.memory_allocated() > 0
    assert torch.distributed.get_backend(torch.distributed.new_group(backend="nccl")) == "nccl"
    assert torch.distributed.device_mesh.init_device_mesh("cuda", (1,)).device_type == "sim"
