"""The state-dict type of a wrapper, and what `state_dict` and `load_state_dict` do under each."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from ..core.module import ShardedModule
from ..core.shard import find_shard
from ..core.tree import settle
from ..state.model import (
    load_full_state_dict,
    load_pieces,
    make_whole,
    mismatches,
    own_state,
    refuse_together,
    shape_of,
    whole_shapes,
)
from . import options
from .views import as_dtensor

_CONFIGS = {
    options.StateDictType.FULL_STATE_DICT: (options.FullStateDictConfig, options.FullOptimStateDictConfig),
    options.StateDictType.LOCAL_STATE_DICT: (options.LocalStateDictConfig, options.LocalOptimStateDictConfig),
    options.StateDictType.SHARDED_STATE_DICT: (
        options.ShardedStateDictConfig,
        options.ShardedOptimStateDictConfig,
    ),
}


def _settings(kind: options.StateDictType, *configs: Any) -> options.StateDictSettings:
    chosen: list[Any] = []
    for config, expected in zip(configs, _CONFIGS[kind], strict=True):
        if config is not None and type(config) is not expected:
            raise RuntimeError(f"Expected state_dict_config of type {expected} but got {type(config)}")
        chosen.append(config or expected())
    return options.StateDictSettings(kind, *chosen)


class TypedState(ShardedModule):
    """The wrapper's part in saving and loading. It adds nothing to the names in a state."""

    module: nn.Module
    compute_device: torch.device
    process_group: dist.ProcessGroup
    _settings = _settings(options.StateDictType.FULL_STATE_DICT, None, None)

    @staticmethod
    def get_state_dict_type(module: nn.Module) -> options.StateDictSettings:
        found = [inner._settings for inner in module.modules() if isinstance(inner, TypedState)]
        if any(settings != found[0] for settings in found):
            raise AssertionError("All FSDP modules must have the same state dict settings.")
        return found[0] if found else TypedState._settings

    @staticmethod
    def set_state_dict_type(
        module: nn.Module,
        state_dict_type: options.StateDictType,
        state_dict_config: options.StateDictConfig | None = None,
        optim_state_dict_config: options.OptimStateDictConfig | None = None,
    ) -> options.StateDictSettings:
        """Set it for all wrappers in `module`, and return what it was."""
        before = TypedState.get_state_dict_type(module)
        settings = _settings(state_dict_type, state_dict_config, optim_state_dict_config)
        for inner in module.modules():
            if isinstance(inner, TypedState):
                inner._settings = settings
        return before

    @staticmethod
    @contextmanager
    def state_dict_type(
        module: nn.Module,
        state_dict_type: options.StateDictType,
        state_dict_config: options.StateDictConfig | None = None,
        optim_state_dict_config: options.OptimStateDictConfig | None = None,
    ) -> Iterator[None]:
        before = TypedState.set_state_dict_type(
            module, state_dict_type, state_dict_config, optim_state_dict_config
        )
        try:
            yield
        finally:
            TypedState.set_state_dict_type(module, **vars(before))

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:  # type: ignore[override]
        """Collective, unless `keep_vars` asks for the variables themselves, which are the shards."""
        state = OrderedDict() if destination is None else destination
        if keep_vars:
            self.module.state_dict(destination=state, prefix=prefix, keep_vars=True)
            return state
        config: Any = self._settings.state_dict_config
        is_full = self._settings.state_dict_type is options.StateDictType.FULL_STATE_DICT
        settle(self)
        earlier = set(state)
        self.module.state_dict(destination=state, prefix=prefix, keep_vars=True)
        # An ignored table may be on the host because it does not fit the device.
        devices = {
            name: self.compute_device if find_shard(entry) else entry.device
            for name, entry in state.items()
            if isinstance(entry, torch.Tensor)
        }
        if is_full:
            make_whole(self, state, prefix)
        for name in [name for name in state if name not in earlier]:
            if is_full and config.rank0_only and self.process_group.rank() != 0:
                del state[name]
            elif isinstance(state[name], torch.Tensor):
                device = torch.device("cpu") if config.offload_to_cpu else devices[name]
                shard, data = find_shard(state[name]), state[name].detach().to(device)
                state[name] = data if shard is None else as_dtensor(shard, data)
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if assign:
            raise ValueError("A sharded module cannot take over whole tensors: leave out assign=True.")
        if self._settings.state_dict_type is options.StateDictType.FULL_STATE_DICT:
            return load_full_state_dict(self, state_dict, strict=strict)
        given = {name: shape_of(value) for name, value in state_dict.items()}
        refuse_together(self, mismatches(whole_shapes(own_state(self)), given, strict=strict))
        return load_pieces(self, dict(state_dict), strict=strict)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._cut_to_shards(state_dict, prefix)
        inside = {name: state_dict.pop(name) for name in list(state_dict) if name.startswith(prefix)}
        state_dict.update({f"{prefix}module.{name.removeprefix(prefix)}": v for name, v in inside.items()})

    def _cut_to_shards(self, state_dict: dict[str, Any], prefix: str) -> None:
        """The tensors are still full if the load started at an unsharded module around this one."""
        self._fsdp_forward_pass.settle()
        is_sharded = self._settings.state_dict_type is not options.StateDictType.FULL_STATE_DICT
        for name, param in self.state_dict(prefix=prefix, keep_vars=True).items():
            if (shard := find_shard(param)) is None or name not in state_dict:
                continue
            if is_sharded and isinstance(state_dict[name], DTensor):
                state_dict[name] = shard.unwrap(state_dict[name])
            elif state_dict[name].shape == shard.layout.whole_shape:
                state_dict[name] = shard.layout.shard_of(state_dict[name])
