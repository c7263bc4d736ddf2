"""`LSTM` and `GRU` on an accelerator: their fused cells, and what cuDNN does to their weights.

A workspace carries a cell's gates to backward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance.sim.names import DEVICE_TYPE

_CUDNN_DTYPES = (torch.float16, torch.float32, torch.float64)


def flatten_weights(flatten_elsewhere: Callable[[], None], module: torch.nn.RNNBase) -> None:
    """Moves the weights to one new block, so they no longer share memory with an engine's buffers."""
    weights: list[Any] = module._flat_weights
    if not all(
        type(each) in (Tensor, torch.nn.Parameter) and each.device.type == DEVICE_TYPE for each in weights
    ):
        return flatten_elsewhere()
    dtypes, places = {each.dtype for each in weights}, {each.data_ptr() for each in weights}
    is_complete = len(places) == len(module._flat_weights_names)
    if is_complete and len(dtypes) == 1 and dtypes.pop() in _CUDNN_DTYPES and torch.backends.cudnn.enabled:
        with torch.inference_mode(weights[0].is_inference()), torch.no_grad():
            block = torch.cat([each.flatten() for each in weights])
            for weight, part in zip(weights, block.split([each.numel() for each in weights]), strict=True):
                weight.data = part.view_as(weight)
    return None


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    new_cell = forget * cell + admit * candidate
    return emit * new_cell.tanh(), new_cell, torch.cat([admit, forget, candidate, emit], dim=1)


def lstm_cell_backward(
    grad_hidden: Tensor | None,
    grad_new_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    admit, forget, candidate, emit = workspace.chunk(4, dim=1)
    squashed = new_cell.tanh()
    grad_hidden = torch.zeros_like(cell) if grad_hidden is None else grad_hidden
    grad = _biased(grad_hidden * emit * (1 - squashed.square()), grad_new_cell)
    by_gate = [
        grad * candidate * admit * (1 - admit),
        grad * cell * forget * (1 - forget),
        grad * admit * (1 - candidate.square()),
        grad_hidden * squashed * emit * (1 - emit),
    ]
    grad_gates = torch.cat(by_gate, dim=1)
    return grad_gates, grad * forget, grad_gates.sum(0) if has_bias else None


def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_keep, input_new = _biased(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_keep, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset, keep = (input_reset + hidden_reset).sigmoid(), (input_keep + hidden_keep).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, hidden_new], dim=1)


def gru_cell_backward(
    grad: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    reset, keep, new, hidden, hidden_new = workspace.chunk(5, dim=1)
    grad_new = grad * (1 - keep) * (1 - new.square())
    grad_reset = grad_new * hidden_new * reset * (1 - reset)
    grad_keep = grad * (hidden - new) * keep * (1 - keep)
    grad_input_gates = torch.cat([grad_reset, grad_keep, grad_new], dim=1)
    grad_hidden_gates = torch.cat([grad_reset, grad_keep, grad_new * reset], dim=1)
    grad_input_bias = grad_input_gates.sum(0) if has_bias else None
    grad_hidden_bias = grad_hidden_gates.sum(0) if has_bias else None
    return grad_input_gates, grad_hidden_gates, grad * keep, grad_input_bias, grad_hidden_bias


KERNELS: dict[str, Callable[..., Any]] = {
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
    "_thnn_fused_gru_cell": gru_cell,
    "_thnn_fused_gru_cell_backward": gru_cell_backward,
}
