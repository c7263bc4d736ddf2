"""A training script for CUDA and NCCL that knows nothing of the harness. Each word changes one thing."""

import contextlib
import functools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WORDS = set(sys.argv[1:])
VOCAB, WIDTH, LENGTH, BATCH, STEPS, MAX_NORM = 130, 16, 16, 4, 6, 0.05
WRAPS = "fsdp1" in WORDS


def has(*words):
    return not WORDS.isdisjoint(words)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(LENGTH) if has("batch-norm") else nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.2 if has("dropout") else 0)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).relu()))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, 2**26 if has("huge") else WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.register_buffer("frequencies", torch.linspace(0.5, 1, WIDTH), persistent=False)
        if has("tied"):
            self.head.weight = self.tokens.weight
        self.tokens.requires_grad_(not has("frozen"))

    def reset_parameters(self):
        if not has("unset-buffer"):
            self.frequencies.copy_(torch.linspace(0.5, 1, WIDTH))

    def forward(self, ids):
        x = self.tokens(ids)
        return self.head(self.blocks(x * self.frequencies.to(x.dtype)))


def wrap(model, device):
    def materialise(module):
        module.to_empty(device=device, recurse=False)
        if has("meta"):
            getattr(module, "reset_parameters", lambda: None)()

    dtype = torch.float16 if has("float16") else torch.bfloat16 if has("bfloat16") else None
    strategy = (
        "HYBRID_SHARD" if has("hybrid", "one-shard") else "SHARD_GRAD_OP" if has("zero2") else "FULL_SHARD"
    )
    shape = (dist.get_world_size(), 1) if has("one-shard") else (2, 2)
    return FSDP(
        model,
        auto_wrap_policy=functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={Block}),
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        device_mesh=init_device_mesh("cuda", shape, mesh_dim_names=("a", "b")) if "HYB" in strategy else None,
        mixed_precision=dtype and fsdp.MixedPrecision(dtype, dtype, dtype),
        cpu_offload=fsdp.CPUOffload(has("offload")),
        device_id=device,
        use_orig_params=not has("flat"),
        sync_module_states=has("broadcast"),
        param_init_fn=materialise if has("broadcast", "meta") else None,
    )


def shard(model):
    options = {}
    if has("bfloat16"):
        options["mp_policy"] = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if has("offload"):
        options["offload_policy"] = fsdp.CPUOffloadPolicy()
    if has("hybrid", "tensor"):
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("outer", "inner"))
        options["mesh"] = mesh["outer"] if has("tensor") else mesh
    for block in model.blocks:
        if has("tensor"):
            parallelize_module(block, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fsdp.fully_shard(block, **options)
    return model if has("no-root") else fsdp.fully_shard(model, **options)


def build(rank, device):
    torch.manual_seed(rank if has("seed-per-rank", "broadcast") else 0)
    with torch.device("meta" if has("meta", "huge") or (has("broadcast") and rank) else "cuda"):
        model = Model().to(torch.bfloat16 if has("weights-in-bfloat16") else torch.float32)
    early = torch.optim.AdamW(model.parameters()) if has("early-optimizer") else None
    if not has("unsharded"):
        model = wrap(model, device) if WRAPS else shard(model)
    if has("meta", "huge") and not WRAPS:
        model.to_empty(device="cuda")
        for module in model.modules() if not has("unset-weights") else ():
            getattr(module, "reset_parameters", lambda: None)()
    if has("recompute"):
        apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
    return model, [early] if early else optimizers_for(model)


def optimizers_for(model):
    named = [(n, p) for n, p in model.named_parameters() if not (has("head-left-out") and "head" in n)]
    rate = 1e-5 if has("weights-in-bfloat16") else 1e-2 * (1 + dist.get_rank() * has("rate-per-rank"))
    decays = (lambda n, p: p.ndim > 1) if has("decay-by-shape") else (lambda n, p: "bias" not in n)
    first, second = ([p for n, p in named if decays(n, p) == wanted] for wanted in (True, False))
    if has("flat") and not has("decay-by-name"):
        return [torch.optim.AdamW(model.parameters(), rate)]
    if has("two-optimizers"):
        options = {"lr": rate, "foreach": not has("unbatched")}
        return [torch.optim.AdamW(first, **options), torch.optim.SGD(second, momentum=0.9, **options)]
    groups = [{"params": first, "weight_decay": 0.1}, {"params": second, "weight_decay": 0.0}]
    return [torch.optim.AdamW(groups, rate)]


def batches(rank, device):
    ranks = dist.get_world_size() // (2 if has("tensor") else 1)
    rows = BATCH * ranks * (4 if has("epochs") else 2 * STEPS)
    text = torch.randint(VOCAB, (rows, LENGTH + 1), generator=torch.Generator().manual_seed(1))
    dataset = TensorDataset(text[:, :-1], text[:, 1:])
    sampler = DistributedSampler(
        dataset, ranks, 0 if has("same-batches") else rank * ranks // dist.get_world_size()
    )
    loader = DataLoader(dataset, BATCH, sampler=sampler, num_workers=int(has("workers")), pin_memory=True)
    side = torch.cuda.Stream() if has("race") else None
    for epoch in range(STEPS):
        if not has("no-set-epoch"):
            sampler.set_epoch(epoch)
        for batch in loader:
            with torch.cuda.stream(side):
                batch = [tensor.to(device, non_blocking=True) for tensor in batch]
            yield batch


def without_sync(model, wanted):
    if WRAPS:
        return model.no_sync() if wanted else contextlib.nullcontext()
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(not wanted)
    return contextlib.nullcontext()


def clip(model):
    parameters = model.parameters()
    if has("own-clip", "local-clip"):
        gradients = [p.grad if WRAPS else p.grad.to_local() for p in parameters if p.grad is not None]
        squares = sum(gradient.float().square().sum() for gradient in gradients)
        if has("own-clip"):
            dist.all_reduce(squares)
        for gradient in gradients:
            gradient.mul_((MAX_NORM / squares.sqrt()).clamp(max=1))
    elif has("spent-iterator"):
        norm = nn.utils.get_total_norm([p.grad for p in parameters])
        nn.utils.clip_grads_with_norm_(parameters, MAX_NORM, norm)
    elif WRAPS and not has("plain-clip"):
        model.clip_grad_norm_(MAX_NORM)
    elif not has("no-root", "tensor", "offload"):
        nn.utils.clip_grad_norm_(parameters, MAX_NORM)


def train(model, optimizers, rank, device):
    scaler_class = torch.amp.GradScaler if has("plain-scaler") else ShardedGradScaler
    scaler = scaler_class(enabled=has("float16"), init_scale=256.0)
    data, history = batches(rank, device), []
    call = torch.compile(model) if has("compile") else model
    for step in range(STEPS - (rank if has("uneven-steps") else 0)):
        if has("stalls") and step == 4:
            time.sleep(600)
        for last in (True,) if has("one-microbatch") else (False, True):
            ids, labels = next(data)
            skips = has("accumulate", "never-syncs") and (not last or has("never-syncs"))
            with without_sync(model, skips):
                with torch.autocast("cuda", torch.bfloat16, enabled=has("autocast")):
                    logits = call(ids)
                loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
                scaler.scale(loss / 2).backward()
            if has("keeps-outputs"):
                history.append(logits)
        for optimizer in optimizers if not has("no-unscale") else ():
            scaler.unscale_(optimizer)
        clip(model)
        if has("zero-before-step"):
            model.zero_grad()
        for optimizer in optimizers if not has("never-steps") else ():
            scaler.step(optimizer)
        scaler.update()
        for optimizer in optimizers if not has("no-zero-grad") else ():
            optimizer.zero_grad()
        if has("evaluate") or (has("evaluate-on-rank-0") and rank == 0):
            with torch.no_grad():
                model(ids)
        if has("saves-one-shard") and rank == 0:
            torch.save(optimizers[0].state_dict(), "optimizer.pt")
        if has("saves-each-shard"):
            torch.save(optimizers[0].state_dict(), f"optimizer-{rank}.pt")
        if has("files"):
            write_files(model, optimizers, rank, step)


def write_files(model, optimizers, rank, step):
    weights, state = get_state_dict(model, optimizers)
    dcp.save({"weights": weights, "state": state}, checkpoint_id=f"out/step-{step}")
    if rank == 0:
        with open("out/log.txt", "a") as log:
            print(step, os.getpid(), file=log)
        torch.save(os.getpid(), "out/pid.tmp")
        os.replace("out/pid.tmp", "out/pid.pt")


def resume(model, optimizers):
    if folders := sorted(Path("out").glob("step-*")):
        weights, state = get_state_dict(model, optimizers)
        dcp.load({"weights": weights, "state": state}, checkpoint_id=folders[-1])
        set_state_dict(model, optimizers, model_state_dict=weights, optim_state_dict=state)
    dist.barrier()


def main(rank):
    os.environ["MASTER_PORT"] = "12355" if has("spawn") else os.environ["MASTER_PORT"]
    device = torch.device("cuda", 0 if has("one-device") else rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", rank=rank, world_size=torch.cuda.device_count())
    model, optimizers = build(rank, device)
    if has("raises") and rank == 1:
        raise ValueError("no <such> data")
    if has("dies") and rank == 1:
        os._exit(3)
    if has("hangs") and rank == 1:
        time.sleep(600)
    if has("files"):
        resume(model, optimizers)
    train(model, optimizers, rank, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    if has("spawn"):
        torch.multiprocessing.spawn(main, nprocs=torch.cuda.device_count())
    else:
        main(int(os.environ["LOCAL_RANK"]))
