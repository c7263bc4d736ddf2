"""A unit of the stand-in for FSDP1: its buffers, its state dict, and what stands for its flat parameter."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import fsdp

from fsdp_conformance.check.shadow import api, wrapping
from fsdp_conformance.check.shadow import unit as units
from fsdp_conformance.check.shadow.saved_tensors import for_loading, for_saving, saved_name
from fsdp_conformance.check.shadow.unit import Unit, Weight
from fsdp_conformance.observe.memory import local_piece

PREFIX = "_fsdp_wrapped_module."
_CPU = torch.device("cpu")


class WrapperUnit(Unit):
    def __init__(
        self,
        weights: list[Weight],
        device: torch.device,
        modules: list[nn.Module],
        options: wrapping.Arguments,
    ) -> None:
        super().__init__(weights, device)
        self.modules, self.mesh = modules, options.device_mesh
        self._uses_original_parameters = options.use_orig_params
        self.policy = options.mixed_precision or fsdp.MixedPrecision()
        self.keeps_low_precision_gradients = self.policy.keep_low_precision_grads
        self.is_sharded = options.sharding_strategy is not fsdp.ShardingStrategy.NO_SHARD
        self.is_sharded &= wrapping.groups_of(options)[0].size() > 1
        self.settings = fsdp.StateDictSettings(
            fsdp.StateDictType.FULL_STATE_DICT, fsdp.FullStateDictConfig(), fsdp.FullOptimStateDictConfig()
        )
        self._buffer_dtypes = {slot: buffer.dtype for slot, buffer in self._buffers()}

    def _buffers(self) -> Iterator[tuple[tuple[nn.Module, str], Tensor]]:
        for module in self.modules:
            yield from (((module, name), each) for name, each in module.named_buffers(recurse=False))

    def cast_buffers(self) -> None:
        for slot, buffer in self._buffers():
            dtype = self._buffer_dtypes.get(slot) if self.in_full_precision else self.policy.buffer_dtype
            wrapping.move_in_place(buffer, self.device)
            if dtype not in (None, buffer.dtype) and buffer.is_floating_point():
                buffer.data = buffer.data.to(dtype)

    def _keys(self, wrapped: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, str]]:
        """The unit's own entries in a state dict."""
        parameters = {slot for weight in self.weights for slot in weight.slots}
        own = set(self.modules)
        for path, module in wrapped.named_modules(remove_duplicate=False):
            buffers = module._buffers if module in own else ()
            for name in (*(name for name in module._parameters if (module, name) in parameters), *buffers):
                yield prefix + saved_name(f"{path}.{name}"), module, name

    def finish_state_dict(self, wrapped: nn.Module, state: dict[str, Any], prefix: str, rank: int) -> None:
        _move_keys(state, prefix + PREFIX, prefix)
        config: Any = self.settings.state_dict_config
        is_full = self.settings.state_dict_type is fsdp.StateDictType.FULL_STATE_DICT
        device = _CPU if config.offload_to_cpu else self.device
        for key, module, name in self._keys(wrapped, prefix):
            if key not in state:
                continue
            if name in module._parameters:
                state[key] = for_saving(state[key], device, is_full=is_full, mesh=self.mesh)
            else:
                dtype = self._buffer_dtypes.get((module, name)) if self.policy.buffer_dtype else None
                state[key] = state[key].to(device=device, dtype=dtype)
            if is_full and config.rank0_only and rank:
                del state[key]

    def prepare_to_load(self, wrapped: nn.Module, state: dict[str, Any], prefix: str) -> None:
        if prefix + "_flat_param" in state:
            api.refuse("a `LOCAL_STATE_DICT` holds flat shards, which the shadow cannot load")
        for key, module, name in self._keys(wrapped, prefix):
            if key in state and name in module._parameters:
                state[key] = for_loading(state[key], getattr(module, name), self.device)
        _move_keys(state, prefix, prefix + PREFIX)

    @contextmanager
    def summoned(self, *, writes_back: bool, to_cpu: bool, with_gradients: bool) -> Iterator[None]:
        self.use_resting()
        parameters = [weight.shown for weight in self.weights]
        gradients = {each: each.grad for each in parameters if each.grad is not None}
        tensors = [*parameters, *(gradients.values() if with_gradients else ())]
        homes = [each.device for each in tensors]
        # Without shards FSDP1 has nothing to gather, so the script gets at the values themselves.
        discards = self.is_sharded and not writes_back
        before = [local_piece(each).detach().clone() for each in tensors] if discards else []
        hidden = {} if self._uses_original_parameters else gradients  # the flat parameter would have them
        for parameter in hidden:
            parameter.grad = None
        for tensor in tensors:
            wrapping.move_in_place(tensor, _CPU if to_cpu else self.device)
        try:
            yield
        finally:
            for tensor, home in zip(tensors, homes, strict=True):
                wrapping.move_in_place(tensor, home)
            for tensor, values in zip(tensors, before, strict=False):
                local_piece(tensor).data.copy_(values)
            for parameter, gradient in hidden.items():
                parameter.grad = gradient


def _move_keys(state: dict[str, Any], old: str, new: str) -> None:
    moved = {key: state.pop(key) for key in list(state) if key.startswith(old)}
    state.update({new + key.removeprefix(old): value for key, value in moved.items()})


class FlatParameter(api.Private):
    """The unit's parameters as one vector. Accelerate widens a unit to float32 through it."""

    @property
    def _params(self) -> list[Tensor]:
        return [weight.shown for weight in self._unit.weights]

    @property
    def _fqns(self) -> list[str]:
        names = {parameter: name for name, parameter in self._unit.modules[0].named_parameters()}
        return [saved_name(names[parameter]) for parameter in self._params]

    @property
    def requires_grad(self) -> bool:
        return any(parameter.requires_grad for parameter in self._params)

    @property
    def dtype(self) -> torch.dtype:
        return self._params[0].dtype

    @property
    def device(self) -> torch.device:
        return self._params[0].device

    @property
    def data(self) -> Tensor:
        return torch.cat([local_piece(parameter).detach().flatten() for parameter in self._params])

    def __setattr__(self, name: str, flat: Tensor) -> None:
        if name != "data" or any(weight.inner for weight in self._unit.weights):
            super().__setattr__(name, flat)
        pieces = flat.split([parameter.numel() for parameter in self._params])
        for weight, piece in zip(self._unit.weights, pieces, strict=True):
            weight.dtype = weight.dtype or weight.shown.dtype  # the forward's dtype was settled at wrapping
            units.dtypes_in_use.add(weight.dtype)
            weight.shown.data = piece.view(weight.shown.shape).clone()


class FlatParamHandle(api.Private):
    @cached_property
    def flat_param(self) -> FlatParameter:
        return FlatParameter(self._unit)

    @property
    def _orig_param_dtype(self) -> torch.dtype:
        return self.flat_param.dtype

    def __setattr__(self, name: str, value: object) -> None:
        """Only what is so already."""
        if name != "_orig_param_dtype" or value != self._orig_param_dtype:
            super().__setattr__(name, value)
