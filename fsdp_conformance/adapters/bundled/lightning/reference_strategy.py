"""Lightning's `FSDPStrategy` over the reference engine. Importing this module imports Lightning."""

from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.strategies.fsdp import _setup_activation_checkpointing
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn


class ReferenceStrategy(FSDPStrategy):
    """Lightning reads the options; only wrapping and the state of a checkpoint are replaced."""

    model: Any

    def __init__(self, engine: ModuleType, **options: Any) -> None:
        super().__init__(**options)
        self.engine = engine
        self._root: nn.Module | None = None

    def setup_environment(self) -> None:
        super().setup_environment()
        # Lightning checks the accelerator for its own strategy only, and not for a subclass.
        if self.root_device.type not in {each.type for each in dist.group.WORLD._device_types}:  # type: ignore[union-attr]
            raise ValueError(
                f"The accelerator is {self.root_device.type}, for which the process group has no backend. "
                "Choose the accelerator that the group was made for."
            )

    def model_sharded_context(self) -> Any:
        return self.engine.enable_wrap(wrapper_cls=self.engine.FullyShardedDataParallel, **self._settings())

    def _setup_model(self, model: nn.Module) -> nn.Module:
        # Lightning calls this before every stage, always with the bare module.
        if self._root is None:
            wrapper = self.engine.FullyShardedDataParallel
            self._root = model if wrapper.fsdp_modules(model) else wrapper(model, **self._settings())
            _setup_activation_checkpointing(self._root, self._activation_checkpointing_kwargs)
        return self._root

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.engine.full_state_dict(self.model)

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return self.engine.full_optimizer_state_dict(self.model, optimizer)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = torch.load(checkpoint_path, weights_only=weights_only)
        self.model.load_state_dict(checkpoint["state_dict"])
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            self.engine.load_full_optimizer_state_dict(self.model, optimizer, state)
        return checkpoint

    def _settings(self) -> dict[str, Any]:
        engine, policy = self.engine, self.mixed_precision_config
        assert policy is not None  # Lightning's precision plugin always has one
        return self.kwargs | {
            "sharding_strategy": engine.ShardingStrategy[self.sharding_strategy.name],
            "cpu_offload": engine.CPUOffload(self.cpu_offload.offload_params),
            "mixed_precision": engine.MixedPrecision(
                policy.param_dtype, policy.reduce_dtype, policy.buffer_dtype
            ),
            "device_id": self.root_device,
        }
