"""Accelerate's own faults in reports/expected, which the Trainer shares, without the harness."""

import copy
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from launcher import main, reproduction
from pieces import data, device, distance, evaluate_inside_a_step, layers, step
from torch import nn
from torch.distributed.fsdp import FSDPModule, wrap


def prepared(model: nn.Module, version: int = 2, **options: Any) -> tuple[Any, Any, Any]:
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    options = {"cpu_ram_efficient_loading": False, "state_dict_type": "SHARDED_STATE_DICT"} | options
    accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=version, **options))
    if version == 1:
        model = accelerator.prepare(model)
        return accelerator, model, accelerator.prepare(sgd(model))
    return accelerator, *accelerator.prepare(model, sgd(model))


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def beside(plain: nn.Module, model: nn.Module) -> str:
    with torch.no_grad():
        return distance({"output": model(data())}, {"output": plain(data())})


@reproduction()
def root_is_never_resharded() -> str:
    plain = layers()
    _, model, optimizer = prepared(layers(), reshard_after_forward=True)
    evaluate_inside_a_step(model, optimizer)
    evaluate_inside_a_step(plain, sgd(plain))
    return beside(plain, model)


@reproduction()
def efficient_loading_leaves_out_buffers() -> str:
    model = layers()
    model.register_buffer("table", torch.tensor(float(dist.get_rank())), persistent=False)
    return f"rank 0 had 0.0; now {float(prepared(model, cpu_ram_efficient_loading=True)[1].table)}"


@reproduction()
def efficient_loading_unties_weights() -> str:
    plain = layers()
    plain[2].weight = plain[0].weight
    _, model, optimizer = prepared(copy.deepcopy(plain), cpu_ram_efficient_loading=True)
    step(model, optimizer)
    step(plain, sgd(plain))
    return beside(plain, model)


@reproduction()
def preparing_again_mixes_up_empty_shards() -> str:
    """A second `Trainer.train()` prepares again, and so does a first one after `evaluate()`."""
    accelerator, model, _ = prepared(nn.Sequential(nn.Linear(4, 1), nn.Linear(1, 1)))
    optimizer = accelerator.prepare(model, sgd(model))[1]
    return f"the optimizer has {len(set(optimizer.param_groups[0]['params']))} of 4 parameters"


@reproduction()
def t5_cannot_run() -> None:
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = prepared(T5ForConditionalGeneration(config), auto_wrap_policy="TRANSFORMER_BASED_WRAP")[1]
    tokens = torch.ones(1, 2, dtype=torch.long, device=device())
    model(input_ids=tokens, decoder_input_ids=tokens)


@reproduction()
def callable_policy_is_ignored() -> str:
    policy = partial(wrap.lambda_auto_wrap_policy, lambda_fn=lambda module: isinstance(module, nn.Linear))
    model = prepared(layers(), auto_wrap_policy=policy)[1]
    return f"{sum(isinstance(layer, FSDPModule) for layer in model)} of 3 layers are units"


@reproduction()
def resuming_loses_optimizer_state() -> str:
    accelerator, model, optimizer = prepared(layers(), 1, use_orig_params=True)
    step(model, optimizer)
    accelerator.save_state("saved")
    accelerator.free_memory()
    accelerator, model, resumed = prepared(layers(), 1, use_orig_params=True)
    accelerator.load_state("saved")
    return f"parameters with momentum: {len(optimizer.state)} saved, {len(resumed.state)} loaded"


@reproduction()
def loading_an_empty_shard_raises() -> None:
    accelerator, model, optimizer = prepared(nn.Linear(4, 1), 1, use_orig_params=True)
    step(model, optimizer)
    accelerator.save_state("saved")
    accelerator.load_state("saved")


@reproduction()
def state_for_rank_zero_after_a_forward() -> None:
    policy = partial(wrap.lambda_auto_wrap_policy, lambda_fn=lambda module: isinstance(module, nn.Linear))
    accelerator, model, optimizer = prepared(layers(), 1, use_orig_params=True, auto_wrap_policy=policy)
    model(data())
    accelerator.get_state_dict(model)
    step(model, optimizer)


if __name__ == "__main__":
    main(redirect_cuda=True)
