"""A small, complete FSDP, written to be read. docs/reference-engine.md gives a reading order."""

from .checkpoint import load_checkpoint, save_checkpoint, start_checkpoint
from .clipping import clip_grad_norm_
from .composable import FSDPModule, fully_shard
from .config import BackwardPrefetch, CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from .initialization import reset_parameters
from .log import LOG_SWITCH
from .module import register_fsdp_forward_method
from .optimizer_state import full_optimizer_state_dict, load_full_optimizer_state_dict
from .order import RankDivergenceError
from .scaler import ShardedGradScaler
from .state import (
    full_gradients,
    full_state_dict,
    load_full_state_dict,
    load_local_state_dict,
    local_state_dict,
)
from .wrapper import FullyShardedDataParallel
from .wrapper_options import CPUOffload, MixedPrecision, ShardingStrategy
from .wrapping import (
    ModuleWrapPolicy,
    always_wrap_policy,
    enable_wrap,
    lambda_auto_wrap_policy,
    size_based_auto_wrap_policy,
    transformer_auto_wrap_policy,
    wrap,
)

__all__ = [
    "LOG_SWITCH",
    "BackwardPrefetch",
    "CPUOffload",
    "CPUOffloadPolicy",
    "FSDPModule",
    "FullyShardedDataParallel",
    "MixedPrecision",
    "MixedPrecisionPolicy",
    "ModuleWrapPolicy",
    "OffloadPolicy",
    "RankDivergenceError",
    "ShardedGradScaler",
    "ShardingStrategy",
    "always_wrap_policy",
    "clip_grad_norm_",
    "enable_wrap",
    "full_gradients",
    "full_optimizer_state_dict",
    "full_state_dict",
    "fully_shard",
    "lambda_auto_wrap_policy",
    "load_checkpoint",
    "load_full_optimizer_state_dict",
    "load_full_state_dict",
    "load_local_state_dict",
    "local_state_dict",
    "register_fsdp_forward_method",
    "reset_parameters",
    "save_checkpoint",
    "size_based_auto_wrap_policy",
    "start_checkpoint",
    "transformer_auto_wrap_policy",
    "wrap",
]
