"""The faults behind reports/expected/deepspeed-zero3.toml, without the harness. Arguments choose some."""

import copy
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from launcher import main, reproduction
from pieces import Routed, Turning, data, distance, layers, races_in
from torch import nn
from torch.utils.checkpoint import checkpoint

OFFLOAD = {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}


def initialize(model: nn.Module, bf16: bool = False, **zero_options: Any) -> Any:
    os.environ["DS_ACCELERATOR"] = "cpu"  # until the next lines replace it
    import deepspeed

    from fsdp_conformance.adapters.bundled.deepspeed_sim import SimAccelerator

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.accelerator.set_accelerator(SimAccelerator())
    sizes = {
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "reduce_bucket_size": 20,
    }
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": 3} | sizes | zero_options,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def gradient_size(parameter: nn.Parameter) -> float:
    from deepspeed.utils import safe_get_full_grad

    return float(safe_get_full_grad(parameter).norm())


@reproduction()
def master_weights_are_rounded() -> str:
    initialize(model := layers(), bf16=True)
    from deepspeed.utils import safe_get_full_fp32_param

    masters = {name: safe_get_full_fp32_param(parameter) for name, parameter in model.named_parameters()}
    return distance(masters, layers().state_dict())


@reproduction()
def unused_parameter_shows_its_last_gradient() -> str:
    engine = initialize(model := Routed(*layers()))
    engine.backward(engine(data()).sum())
    engine.step()
    engine.backward(engine(data(), (0, 2)).sum())
    return f"norm of the skipped layer's gradient: {gradient_size(model[1].weight)}"


@reproduction()
def offloaded_gradients_read_as_zero() -> str:
    engine = initialize(model := layers(), **OFFLOAD)
    engine.backward(engine(data()).sum())
    return f"norm of a used layer's gradient: {gradient_size(model[1].weight)}"


@reproduction()
def retained_graph() -> None:
    engine = initialize(layers())
    loss = engine(data()).sum()
    engine.backward(loss, retain_graph=True)
    engine.backward(loss)


@reproduction()
def reentrant_checkpoint_of_a_module_called_twice() -> None:
    class Twice(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            for index in (0, 1, 1):
                x = checkpoint(self[index], x.requires_grad_(), use_reentrant=True)
            return x

    engine = initialize(Twice(*layers(2)))
    engine.backward(engine(data()).sum())


@reproduction()
def backward_after_an_exception() -> None:
    engine = initialize(model := layers())
    hook = model[1].register_full_backward_hook(lambda *_: 1 / 0)
    with suppress(ZeroDivisionError):
        engine.backward(engine(data()).sum())
    hook.remove()
    engine.optimizer.zero_grad()
    engine.backward(engine(data()).sum())


@reproduction()
def ranks_use_different_modules() -> str:
    plain, route = Routed(*layers()), (dist.get_rank(),)
    output = initialize(copy.deepcopy(plain))(data(), route)
    return distance({"output": output}, {"output": plain(data(), route)})


def races_in_training(each_step: Callable[[Any, torch.Tensor], object], **zero_options: Any) -> str:
    model = Routed(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    engine, x = initialize(model, **zero_options), data()

    def train() -> None:
        for _ in range(3):
            engine.backward(engine(x).sum())
            each_step(engine, x)
            engine.step()

    return races_in(train)


@reproduction()
def gather_races_with_the_step() -> str:
    return races_in_training(lambda engine, x: engine.backward(engine(x).sum()))


@reproduction()
def offloaded_prefetch_is_dropped_in_flight() -> str:
    def evaluate(engine: Any, x: torch.Tensor) -> None:
        engine.eval()
        with torch.no_grad():
            engine(x, (0, 2))
        engine.train()

    return races_in_training(evaluate, **OFFLOAD, stage3_prefetch_bucket_size=16)


@reproduction()
def complex_weights_turn_real() -> str:
    engine = initialize(nn.Sequential(*layers(1), Turning()))
    before = engine(data()).detach()
    engine.backward(0 * engine(data()).sum())
    engine.step()
    return f"norm of the output around a step with no gradient: {before.norm()}, {engine(data()).norm()}"


if __name__ == "__main__":
    main(redirect_cuda=True)
