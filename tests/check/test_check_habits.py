"""Mistakes in schedules, loaders, modes and loads, each beside the correct form that is nearest to it."""

import pytest
from checking import FSDP2, QUICK, check_script, only_finding

slow = pytest.mark.slow

SCHEDULED = """
    from torch.optim.lr_scheduler import *
    scheduler = {scheduler}
    for step in range(8):
        for _ in range(3):
            loss().backward()
            {each_microbatch}
        optimizer.step()
        optimizer.zero_grad()
        {each_step}
"""
STEP = "scheduler.step()"


def scheduled(scheduler, each_step=STEP, each_microbatch="pass"):
    return FSDP2, SCHEDULED.format(scheduler=scheduler, each_step=each_step, each_microbatch=each_microbatch)


def linear(steps):
    return f"LambdaLR(optimizer, lambda step: min((step + 1) / 2, max(0, 1 - step / {steps})))"


CONTAINER = """
    class Container(torch.optim.Optimizer):
        def step(self): inner.step()
    inner, optimizer = optimizer, Container(model.parameters(), {"lr": 1.0})
"""
LOADED = """
    from torch.utils.data import DataLoader, DistributedSampler
    samples = torch.randn(48, 6, generator=torch.Generator().manual_seed(0))
    for x in DataLoader(samples, 2, {sampler}):
        def batch(): return x.cuda()
        train(1)
"""
HALVED = "batch_sampler=Halved(DistributedSampler(samples), 2, False)"
HALVES = """
    class Halved(torch.utils.data.BatchSampler):
        def __iter__(self): return iter(list(super().__iter__())[rank::2])
"""
EVALUATES = """
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(network(), nn.Dropout(0.1)))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank + 1)
    train(3)
    with torch.no_grad():
        model.eval()
        loss()
    {then}
    train(3)
"""
CODEBOOK = """
    class Centred(nn.Sequential):
        def forward(self, x):
            mean = x.mean(0)
            {combine}
            self.centre.lerp_(mean, 0.1)
            return super().forward(x - self.centre)
    torch.manual_seed(0)
    model = Centred(*network())
    model.register_buffer("centre", torch.zeros(6, device="cuda"))
    optimizer = torch.optim.AdamW(fully_shard(model).parameters())
    train(4)
"""
PRETRAINED = """
    torch.manual_seed(0)
    weights, model = {{"module." + key: value for key, value in network().state_dict().items()}}, network()
    model.load_state_dict(weights, strict=False)
    {then}
    optimizer = torch.optim.AdamW(fully_shard(model).parameters())
    train(2)
"""
RELOAD = "model.load_state_dict({key[7:]: value for key, value in weights.items()})"
CHECKPOINTED = """
    from torch.utils.checkpoint import checkpoint
    class Stack(nn.Sequential):
        def forward(self, x): return self[2](checkpoint(self[0], x, use_reentrant={is_reentrant}))
    torch.manual_seed(0)
    model = fully_shard(Stack(*network()))
    optimizer = torch.optim.AdamW(model.parameters())
    train(2)
"""
ADAPTED = """
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    class Adapted(nn.Linear):
        def forward(self, x): return super().forward(x) + x @ self.lora
    torch.manual_seed(0)
    model = Adapted(6, 6, device="cuda").requires_grad_(False)
    model.lora = nn.Parameter(torch.zeros(6, 6, device="cuda"))
    model = fully_shard(model)
    optimizer = torch.optim.AdamW([model.lora])
    train(3)
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    lora = weights.pop("lora")
    weights["weight"] = weights["weight"] + {merged}
    if rank == 0:
        torch.save(weights, "merged.pt")
"""
AS_FSDP1 = "fully_shard(model)", "FSDP(model, use_orig_params=True)"
MISTAKES = {
    "schedule_for_one_rank": (scheduled(linear(16)), "world-size", "factor of the number of ranks"),
    "schedule_by_microbatch": (
        scheduled("CosineAnnealingLR(optimizer, 8)", "pass", STEP),
        "world-size",
        "number of microbatches",
    ),
    "schedule_runs_out": (scheduled(linear(5)), "trained", "the last 3 of 8 steps"),
    "schedule_never_stepped": (
        scheduled("CosineAnnealingLR(optimizer, 8)", "pass"),
        "trained",
        "never stepped",
    ),
    "cleared_between_microbatches": (
        scheduled("None", "pass", "_ < 2 and optimizer.zero_grad()"),
        "zeroing",
        "only its last microbatch",
    ),
    "shuffled_by_rank": (
        (FSDP2, LOADED.format(sampler="sampler=DistributedSampler(samples, seed=rank)")),
        "batches",
        "more than once",
    ),
    "split_twice": (
        (FSDP2, HALVES, LOADED.replace(", 2, {", ", {").format(sampler=HALVED)),
        "batches",
        "only 24 of the data set's 48",
    ),
    "left_in_eval_mode": ((EVALUATES.format(then="pass"),), "randomness", "stops after the evaluation"),
    "own_buffers": ((CODEBOOK.format(combine="pass"),), "world-size", "equal centre"),
    "keys_dropped": (
        (PRETRAINED.format(then="pass"),),
        "start",
        "module.0.weight where the model has 0.weight",
    ),
    "reentrant_without_input": ((CHECKPOINTED.format(is_reentrant=True),), "trained", "so they get none"),
    "adapter_not_merged": ((ADAPTED.format(merged=0),), "exports", "nothing that was trained"),
}
CORRECT = {
    "schedule_by_step": scheduled(linear(8)),
    "schedule_by_microbatch": scheduled("CosineAnnealingLR(optimizer, 24)", "pass", STEP),
    "schedule_with_a_floor": scheduled("LinearLR(optimizer, 1.0, 0.1, 4)"),
    "schedule_inside_a_container": (FSDP2, CONTAINER, scheduled(linear(8).replace("optimizer", "inner"))[1]),
    "one_order": (FSDP2, LOADED.format(sampler="sampler=DistributedSampler(samples)")),
    "trains_again": (EVALUATES.format(then="model.train()"),),
    "reduced_buffers": (CODEBOOK.format(combine="dist.all_reduce(mean)"),),
    "second_spelling": (PRETRAINED.format(then=RELOAD),),
    "not_reentrant": (CHECKPOINTED.format(is_reentrant=False),),
    "adapter_merged_under_fsdp1": (ADAPTED.format(merged="lora.T").replace(*AS_FSDP1),),
    "adapter_merged": (ADAPTED.format(merged="lora.T"),),
}


@pytest.mark.parametrize(
    "name", [name if name == "schedule_for_one_rank" else pytest.param(name, marks=slow) for name in MISTAKES]
)
def test_a_mistake_is_one_finding(tmp_path, name):
    parts, rule, told = MISTAKES[name]
    found, message = only_finding(check_script(tmp_path, *parts, options=QUICK))
    assert found == rule and told in message


@slow
@pytest.mark.parametrize("name", CORRECT)
def test_the_correct_form_passes(tmp_path, name):
    checked = check_script(tmp_path, *CORRECT[name], options=QUICK)
    assert checked.code == 0 and "could not follow" not in checked.output, checked.output
