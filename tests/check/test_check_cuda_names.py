from checking import check

SCRIPT = """
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh

rank = int(os.environ["LOCAL_RANK"])
device = torch.device(f"cuda:{rank}")
address = "tcp://localhost:23456"
dist.init_process_group("cpu:gloo,cuda:nccl", address, rank=rank, world_size=2, device_id=device)
mesh = init_device_mesh("cuda", (1, 2), mesh_dim_names=("replicate", "shard"))
assert torch.cuda.current_device() == rank and dist.is_nccl_available()
assert torch.cuda.get_device_properties(device).major >= 8 and torch.cuda.nccl.version() >= (2, 10)
dist.barrier(device_ids=[rank])
torch.manual_seed(0)
with torch.device("cuda"):
    model = fully_shard(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()), mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
generator = torch.Generator(device="cuda").manual_seed(rank)
assert isinstance(generator, torch.Generator)
scaler = torch.cuda.amp.GradScaler(init_scale=4)
start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
for step in range(3):
    start.record()
    with torch.cuda.amp.autocast(), torch.cuda.nvtx.range("forward"), torch.random.fork_rng():
        loss = model(torch.randn(2, 4, device=device, generator=generator)).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
    optimizer.zero_grad()
    end.record()
    torch.cuda.synchronize()
    print(start.elapsed_time(end), torch.cuda.max_memory_reserved(), torch.cuda.memory_summary())
    dist.all_gather_object([None, None], loss.item())
dcp.async_save(model.state_dict(), checkpoint_id="saved").result()
"""


def test_a_script_may_use_cuda_by_its_many_names(tmp_path):
    (tmp_path / "names.py").write_text(SCRIPT)
    checked = check(tmp_path, options="--keep-files kept", target="names.py")
    assert checked.code == 0, checked.output
    assert {"gradients", "saves"} <= checked.with_verdict("pass").keys()
    assert (tmp_path / "kept/saved/.metadata").exists()
