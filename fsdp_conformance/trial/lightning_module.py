"""The `LightningModule` of a `LightningTrial`. Importing this module imports Lightning."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fsdp_conformance.adapters.plan import OptimizerFactory
from fsdp_conformance.trial.drive import Drive


class Host(LightningModule):
    """Takes each batch from the trial, which compares the output, and keeps its oracles in step."""

    trial: Drive
    #: Keywords for each forward.
    keywords: dict[str, Any]

    def __init__(
        self, net: nn.Module, wrap: Callable[[nn.Module], nn.Module], make_optimizer: OptimizerFactory
    ) -> None:
        super().__init__()
        self.net = net
        self._wrap: Callable[[nn.Module], nn.Module] | None = wrap
        self._make_optimizer = make_optimizer

    def configure_model(self) -> None:
        if self._wrap is not None:  # Lightning calls this before every stage
            self.net, self._wrap = self._wrap(self.net), None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._make_optimizer(self.net.named_parameters())

    def training_step(self, *_: Any) -> Tensor | None:
        self._forward = self.trial.forward(**self.keywords)
        return self._forward.loss

    def on_train_batch_end(self, *_: Any) -> None:
        self.trial.backward(self._forward)
        self.trial.step()

    def validation_step(self, *_: Any) -> None:
        self.trial.evaluate(**self.keywords)

    def test_step(self, *_: Any) -> None:
        self.trial.evaluate(**self.keywords)

    def predict_step(self, *_: Any) -> Any:
        return self.trial.evaluate(**self.keywords).output
