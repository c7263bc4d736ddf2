"""The `Trainer` of Hugging Face Transformers, with FSDP2 under it."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.adapters.bundled.fsdp2 import FSDP2Adapter
from fsdp_conformance.adapters.bundled.hugging_face.environment import (
    HuggingFaceAdapter,
    check_distributed,
    forget_earlier_accelerators,
    name_unit_classes,
)
from fsdp_conformance.adapters.interface import Sharded
from fsdp_conformance.adapters.plan import OptimizerFactory, Plan
from fsdp_conformance.spec.errors import Unsupported
from fsdp_conformance.spec.features import BEHAVIOURS, Feature


class TrainerAdapter(HuggingFaceAdapter):
    libraries = ("transformers", "accelerate", "torch")
    # Its loop has one backward for each loss, so it cannot offer every use of autograd.
    features = (BEHAVIOURS - {Feature.AUTOGRAD}) | {
        Feature.NO_RESHARD,
        Feature.NO_SYNC,
        Feature.CPU_OFFLOAD,
        Feature.MIXED_PRECISION,
        Feature.INPUT_CAST,
        Feature.CLIPPING,
        Feature.HOST_INIT,
        Feature.PARAM_GROUPS,
        Feature.SHARDED_CHECKPOINT,
        Feature.TOKEN_LOSS,
        Feature.FINETUNING,
        Feature.EXPORT,
        Feature.WHOLE_SHAPES,
    }
    dtypes = frozenset({torch.bfloat16})
    refusals = FSDP2Adapter.refusals

    def preload(self) -> None:
        from fsdp_conformance.adapters.bundled.hugging_face import paced_trainer

        self.library = paced_trainer

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        if plan.clip is not None and (plan.clip.norm_type != 2 or plan.clip.error_if_nonfinite):
            raise Unsupported("Trainer clips only by the 2-norm, and raises no error")
        forget_earlier_accelerators()
        fsdp = {
            "version": 2,
            "auto_wrap_policy": "TRANSFORMER_BASED_WRAP" if plan.units else "NO_WRAP",
            "transformer_layer_cls_to_wrap": name_unit_classes(plan),
            "reshard_after_forward": plan.reshard_after_forward,
            "cpu_offload": plan.offload,
            "state_dict_type": "SHARDED_STATE_DICT",
        }
        trainer = self.library.PacedTrainer(
            model,
            make_optimizer(model),
            output_dir=tempfile.gettempdir(),
            fsdp=True,
            fsdp_config=fsdp,
            bf16=plan.precision.param is not None,
            max_grad_norm=0.0 if plan.clip is None else plan.clip.max_norm,
        )
        check_distributed(trainer.accelerator, plan)
        trainer.start()
        return TrainerSharded(trainer, plan)


class TrainerSharded(Sharded):
    def __init__(self, trainer: Any, plan: Plan) -> None:
        self.trainer, self._syncs = trainer, True
        super().__init__(trainer.model, trainer.optimizer, plan)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._syncs = False
        try:
            yield
        finally:
            self._syncs = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.module.training or torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        return self.trainer.evaluate_by(lambda model: model(*args, **kwargs))

    def backward(self, loss: Tensor, *, retain_graph: bool = False) -> None:
        self.trainer.accumulate(loss, self._syncs)

    def step(self) -> Tensor | None:
        return self.trainer.update()

    def zero_grad(self, *, set_to_none: bool = True) -> None:
        """As the `Trainer` does. Its optimizer ignores the call while gradients accumulate."""
        self.module.zero_grad(set_to_none=set_to_none)

    def step_on_tokens(self, microbatches: Sequence[Mapping[str, Tensor]], loss_divisor: int) -> object:
        return self.trainer.update(microbatches)

    def full_state(self) -> Mapping[str, Tensor]:
        return self.trainer.accelerator.get_state_dict(self.module)

    def save(self, folder: Path) -> None:
        self.trainer.save_into(folder)

    def load(self, folder: Path) -> None:
        self.trainer.start(resume_from=next(folder.glob("checkpoint-*")))
        self.optimizer = self.trainer.optimizer

    def recover(self) -> None:
        if hasattr(type(self.module), "reset_iter_state"):
            self.module.reset_iter_state()  # type: ignore[operator]

    def close(self) -> None:
        self.trainer.stop()
        self.trainer.accelerator.free_memory()
