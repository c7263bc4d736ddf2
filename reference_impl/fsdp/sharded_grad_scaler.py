"""The loss scaler."""

from ..fsdp1.scaler import ShardedGradScaler as ShardedGradScaler
