"""PyTorch's own FSDP runs on the device, and the race checker tells it from one with a wait removed."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sim_process import on_sim
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from fsdp_conformance import sim

MODES = ("plain", "offload", "mixed", "accumulate", "no_sync", "side_stream", "offload mixed side_stream")


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)), nn.Linear(8, 2))


def shard(version, mode, model):
    names = ("replicate", "shard") if "hybrid" in mode else ("shard",)
    mesh = init_device_mesh("sim", (2,) * len(names), mesh_dim_names=names)
    low = torch.bfloat16 if "mixed" in mode else None
    if version == 1:
        return fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy({nn.Sequential}),
            device_id=torch.sim.current_device(),
            device_mesh=mesh,
            sharding_strategy=fsdp.ShardingStrategy["HYBRID_SHARD" if "hybrid" in mode else "FULL_SHARD"],
            cpu_offload=fsdp.CPUOffload("offload" in mode),
            mixed_precision=fsdp.MixedPrecision(low, torch.float32),
        )
    offload = fsdp.CPUOffloadPolicy() if "offload" in mode else fsdp.OffloadPolicy()
    for unit in (*model[:4], model):
        fsdp.fully_shard(
            unit, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(low, torch.float32), offload_policy=offload
        )
    return model


@contextlib.contextmanager
def unsynced(model):
    if isinstance(model, fsdp.FullyShardedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def train(model, mode, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        if "accumulate" in mode or "no_sync" in mode:
            with unsynced(model) if "no_sync" in mode else contextlib.nullcontext():
                model(batch).mean().backward()
        loss = model(batch).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss


def train_and_record(version, mode):
    model, batch = shard(version, mode, make_model()), torch.ones(4, 8, device="sim")
    with (
        sim.record_races() as report,
        torch.sim.stream(torch.sim.Stream() if "side_stream" in mode else None),
    ):
        loss = train(model, mode, batch)
    return loss.item(), report


def check_right_and_quiet(version, mode):
    loss, report = train_and_record(version, mode)
    expected = train(make_model(), mode.replace("no_sync", "accumulate"), torch.ones(4, 8))
    assert loss == pytest.approx(expected.item(), rel=0.03 if "mixed" in mode else 1e-5)
    assert report.races == [], "\n".join(map(str, report.races))
    assert report.streams >= 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("version", [1, 2])
@on_sim(ranks=2)
def test_training_is_right_and_quiet(version, mode):
    check_right_and_quiet(version, mode)


@pytest.mark.parametrize("mode", ["hybrid", "hybrid mixed accumulate", "hybrid offload"])
@pytest.mark.parametrize("version", [1, 2])
@on_sim(ranks=4)
def test_hybrid_training_is_right_and_quiet(version, mode):
    check_right_and_quiet(version, mode)


@pytest.mark.parametrize(
    ("version", "mode", "removed", "kind"),
    [
        (2, "plain", "sim.Stream.wait_event", sim.RaceKind.MISSING_WAIT),
        (2, "offload", "sim.Event.synchronize", sim.RaceKind.HOST_ACCESS),
        (1, "plain", "sim.Stream.wait_stream", sim.RaceKind.MISSING_WAIT),
        (1, "plain", "Tensor.record_stream", sim.RaceKind.REUSE),
        (1, "offload", "sim.Stream.synchronize", sim.RaceKind.HOST_ACCESS),
    ],
)
@on_sim(ranks=2)
def test_removed_synchronization_is_reported(version, mode, removed, kind):
    with mock.patch(f"torch.{removed}", lambda *args: None):
        _, report = train_and_record(version, mode)
    assert any(race.kind is kind and "/fsdp/" in str(race) for race in report.races)


@pytest.mark.parametrize("version", [1, 2])
@on_sim(ranks=2)
def test_distributed_checkpoint_round_activate(version):
    model, batch = shard(version, "plain", make_model()), torch.ones(4, 8, device="sim")
    train(model, "plain", batch)
    dcp.save(get_model_state_dict(model), checkpoint_id="saved")
    plain = make_model().to("sim")
    dcp.load(plain.state_dict(), checkpoint_id="saved")
    assert torch.equal(plain(batch), model(batch))


@on_sim(ranks=2)
def test_random_initialization_differs_between_shards():
    with torch.device("meta"):
        model = make_model()
    shard(2, "plain", model).to_empty(device="sim")
    first, second = nn.init.normal_(model[0][0].weight).full_tensor().chunk(2)
    assert (first - second).abs().min() > 0


@pytest.mark.parametrize("mode", ["plain", "offload"])
@on_sim(ranks=2)
def test_sharded_grad_scaler_skips_an_overflow_on_every_rank(mode):
    model = shard(1, mode, make_model())
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), ShardedGradScaler("sim", init_scale=8)
    for factor, moves in ((torch.inf if dist.get_rank() else 1, False), (1, True)):
        before = next(model.parameters()).detach().clone()
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(4, 8, device="sim")).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(before, next(model.parameters())) != moves
    assert scaler.get_scale() == 4
