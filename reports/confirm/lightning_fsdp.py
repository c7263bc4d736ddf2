"""Lightning's own faults in reports/expected/lightning-fsdp*.toml, without the harness."""

from typing import Any

import torch
import torch.distributed as dist
from launcher import main, reproduction
from lightning import Fabric, LightningModule, Trainer, fabric, pytorch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from pieces import data, layers
from torch import nn


def hardware() -> dict[str, Any]:
    already_launched = TorchElasticEnvironment()
    return {"accelerator": "cuda", "devices": dist.get_world_size(), "plugins": [already_launched]}


def under_fabric() -> tuple[Any, Any, Any]:
    runner = Fabric(strategy=fabric.strategies.FSDPStrategy(state_dict_type="full"), **hardware())
    runner.launch()
    model = runner.setup_module(layers())
    return runner, model, runner.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.1))


class Job(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(*layers(1), nn.BatchNorm1d(4))

    def configure_model(self) -> None:
        pass

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, *_: Any) -> torch.Tensor:
        self.norm_class = type(self.net[1]).__name__
        return self.net(data()).sum()

    def validation_step(self, *_: Any) -> None:
        self.net(data())


def fit(strategy: Any, **options: Any) -> tuple[Trainer, Job]:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = Trainer(strategy=strategy, max_epochs=1, **quiet, **hardware(), **options)
    trainer.fit(job := Job(), range(1))
    return trainer, job


@reproduction()
def error_if_nonfinite_is_ignored() -> str:
    runner, model, optimizer = under_fabric()
    runner.backward(model(data()).sum() * torch.nan)
    return f"returned {runner.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=True)}"


@reproduction()
def loading_an_optimizer_without_state() -> None:
    runner, model, optimizer = under_fabric()
    runner.save("saved", {"model": model, "optimizer": optimizer})
    runner.load("saved", {"model": model, "optimizer": optimizer})


@reproduction()
def validation_after_fit_with_a_policy() -> None:
    trainer, job = fit(pytorch.strategies.FSDPStrategy(auto_wrap_policy={nn.BatchNorm1d}))
    trainer.validate(job, range(1))


@reproduction()
def model_parallel_ignores_sync_batchnorm() -> str:
    strategy = pytorch.strategies.ModelParallelStrategy(dist.get_world_size(), tensor_parallel_size=1)
    return f"trained with {fit(strategy, sync_batchnorm=True)[1].norm_class}"


@reproduction()
def complex_tensors_turn_real() -> str:
    runner = Fabric(strategy=fabric.strategies.FSDPStrategy(), **hardware())
    runner.launch()
    (model := layers()).register_buffer("turns", torch.full((2,), 1j))
    return f"a buffer of 1j is {runner.setup_module(model).turns.tolist()}"


if __name__ == "__main__":
    main(redirect_cuda=True)
