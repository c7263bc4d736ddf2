"""A small, complete FSDP, written to be read. docs/reference-engine.md gives a reading order.

This module has all the names of `reference_impl.fsdp` and its submodules, and helpers that PyTorch lacks.
"""

from .core.clipping import clip_grad_norm_ as clip_grad_norm_
from .core.initialization import reset_parameters as reset_parameters
from .core.log import LOG_SWITCH as LOG_SWITCH
from .core.order import RankDivergenceError as RankDivergenceError
from .fsdp import *  # noqa: F403
from .fsdp.experimental import AllGatherInput as AllGatherInput
from .fsdp.sharded_grad_scaler import ShardedGradScaler as ShardedGradScaler
from .fsdp.wrap import *  # noqa: F403
from .state.checkpoint import load_checkpoint as load_checkpoint
from .state.checkpoint import save_checkpoint as save_checkpoint
from .state.checkpoint import start_checkpoint as start_checkpoint
from .state.model import full_gradients as full_gradients
from .state.model import full_state_dict as full_state_dict
from .state.model import load_full_state_dict as load_full_state_dict
from .state.model import load_local_state_dict as load_local_state_dict
from .state.model import local_state_dict as local_state_dict
from .state.optimizer import full_optimizer_state_dict as full_optimizer_state_dict
from .state.optimizer import load_full_optimizer_state_dict as load_full_optimizer_state_dict
