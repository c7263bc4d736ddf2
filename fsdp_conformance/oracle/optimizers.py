"""The optimizers that cases train with, as functions of named parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

NamedParameters = list[tuple[str, nn.Parameter]]
OptimizerRecipe = Callable[[NamedParameters], torch.optim.Optimizer]


def recipe(optimizer: Callable[..., torch.optim.Optimizer], **options: Any) -> OptimizerRecipe:
    """For `optimizer=` in a setup: builds this optimizer class over all parameters, with `options`."""
    return lambda named: optimizer([parameter for _, parameter in named], **options)


# These step one tensor at a time. DTensor plans a batched step anew for each model, which takes longer than
# the training; the cases and programs with `foreach` and `fused` are about such steps.
#: The default. Adam would be nearly blind to a gradient's scale.
MOMENTUM_SGD = recipe(torch.optim.SGD, lr=0.03, momentum=0.8, weight_decay=0.05, foreach=False)
#: The default for an engine that is made for batched AdamW, which needs no operator for SGD's decay.
UNDECAYED_SGD = recipe(torch.optim.SGD, lr=0.03, momentum=0.8, foreach=False)
#: For models with unused parameters: it treats a zero gradient like none, and both are legitimate.
PLAIN_SGD = recipe(torch.optim.SGD, lr=0.05, foreach=False)
#: Adam magnifies the rounding of an element near zero by 1 / `eps`. With `eps` as large as a typical
#: gradient, no single element's luck decides a comparison, and the gradient's scale shows as well.
ADAMW = recipe(torch.optim.AdamW, lr=0.02, eps=0.25, weight_decay=0.1, foreach=False)
#: Subtracts the gradient as it is, for cases whose arithmetic must be exact.
UNIT_SGD = recipe(torch.optim.SGD, lr=1.0, foreach=False)


class _Factored(torch.optim.Optimizer):
    """Adafactor's kind of update. PyTorch's own changes a partial norm in place, which DTensors refuse."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.02})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for parameter in self.param_groups[0]["params"]:
            if (update := parameter.grad) is None:
                continue
            state, scale = self.state[parameter], 1.0
            for dim in range(2) if update.dim() == 2 else ():
                norms = update.square().sum(dim, keepdim=True).sqrt()
                state[f"norms_{dim}"] = (state.get(f"norms_{dim}", norms) + norms) / 2
                scale = scale * (state[f"norms_{dim}"] + 0.25).rsqrt()
            parameter.sub_(update * scale, alpha=self.param_groups[0]["lr"])


#: Scales each matrix's gradient by running statistics of its rows and columns.
ADAFACTOR = recipe(_Factored)
