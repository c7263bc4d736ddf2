"""The state-dict type of a wrapper, and what `state_dict` and `load_state_dict` do under each."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..shard import find_shard
from ..state import load_pieces, mismatches, own_state, refuse_together, shape_of, whole_shapes
from ..tree import settle
from ..wrapper import FullyShardedDataParallel
from . import api
from .views import as_dtensor

_CONFIGS = {
    api.StateDictType.FULL_STATE_DICT: (api.FullStateDictConfig, api.FullOptimStateDictConfig),
    api.StateDictType.LOCAL_STATE_DICT: (api.LocalStateDictConfig, api.LocalOptimStateDictConfig),
    api.StateDictType.SHARDED_STATE_DICT: (api.ShardedStateDictConfig, api.ShardedOptimStateDictConfig),
}


def _settings(kind: api.StateDictType, *configs: Any) -> api.StateDictSettings:
    chosen: list[Any] = []
    for config, expected in zip(configs, _CONFIGS[kind], strict=True):
        if config is not None and type(config) is not expected:
            raise RuntimeError(f"Expected state_dict_config of type {expected} but got {type(config)}")
        chosen.append(config or expected())
    return api.StateDictSettings(kind, *chosen)


class TypedState(FullyShardedDataParallel):
    _settings = _settings(api.StateDictType.FULL_STATE_DICT, None, None)

    @staticmethod
    def get_state_dict_type(module: nn.Module) -> api.StateDictSettings:
        found = [inner._settings for inner in module.modules() if isinstance(inner, TypedState)]
        if any(settings != found[0] for settings in found):
            raise AssertionError("All FSDP modules must have the same state dict settings.")
        return found[0] if found else TypedState._settings

    @staticmethod
    def set_state_dict_type(
        module: nn.Module,
        state_dict_type: api.StateDictType,
        state_dict_config: api.StateDictConfig | None = None,
        optim_state_dict_config: api.OptimStateDictConfig | None = None,
    ) -> api.StateDictSettings:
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
        state_dict_type: api.StateDictType,
        state_dict_config: api.StateDictConfig | None = None,
        optim_state_dict_config: api.OptimStateDictConfig | None = None,
    ) -> Iterator[None]:
        before = TypedState.set_state_dict_type(
            module, state_dict_type, state_dict_config, optim_state_dict_config
        )
        try:
            yield
        finally:
            TypedState.set_state_dict_type(module, **vars(before))

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:  # type: ignore[override]
        if keep_vars:
            return super().state_dict(destination=destination, prefix=prefix, keep_vars=True)
        config: Any = self._settings.state_dict_config
        is_full = self._settings.state_dict_type is api.StateDictType.FULL_STATE_DICT
        settle(self)
        earlier = set(destination or ())
        state = super().state_dict(destination=destination, prefix=prefix, keep_vars=not is_full)
        device = torch.device("cpu") if config.offload_to_cpu else self.compute_device
        for name in [name for name in state if name not in earlier]:
            if is_full and config.rank0_only and self.process_group.rank() != 0:
                del state[name]
            elif isinstance(state[name], torch.Tensor):
                shard, data = find_shard(state[name]), state[name].detach().to(device)
                state[name] = data if shard is None else as_dtensor(shard, data)
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if assign or self._settings.state_dict_type is api.StateDictType.FULL_STATE_DICT:
            return super().load_state_dict(state_dict, strict, assign)
        given = {name: shape_of(value) for name, value in state_dict.items()}
        refuse_together(self, mismatches(whole_shapes(own_state(self)), given, strict=strict))
        return load_pieces(self, dict(state_dict), strict=strict)

    def _cut_to_shards(self, state_dict: dict[str, Any], prefix: str) -> None:
        self._fsdp_forward_pass.settle()
        if self._settings.state_dict_type is not api.StateDictType.FULL_STATE_DICT:
            for name, param in self.state_dict(prefix=prefix, keep_vars=True).items():
                if (shard := find_shard(param)) and isinstance(state_dict.get(name), DTensor):
                    state_dict[name] = shard.unwrap(state_dict[name])
        super()._cut_to_shards(state_dict, prefix)
