"""The model whose checkpoint and local states a release stores, and the training that leads to them."""

import torch
from torch import nn

import reference_impl as fsdp


def plain_model(with_scalar=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.Linear(5, 1))
    if with_scalar:
        model.gain = nn.Parameter(torch.tensor(0.5))
    return model


def sharded(model):
    for module in (model[0], model):
        fsdp.fully_shard(module)
    return model


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=0.1, eps=0.25)


def train(model, optimizer):
    """Every rank has the same batch, so plain PyTorch gives the same result."""
    batch = torch.arange(6.0, device=next(model.parameters()).device).view(2, 3)
    with model[2].register_forward_hook(lambda _, __, output: output * getattr(model, "gain", 1)):
        model(batch).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
