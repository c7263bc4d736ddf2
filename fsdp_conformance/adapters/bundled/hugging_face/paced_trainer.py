"""A `Trainer` whose `train()` runs as a coroutine, so that a case decides what it trains on, and when.

Preparation, backward, `no_sync`, clipping, the step, evaluation, saving and resuming stay the `Trainer`'s.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from greenlet import greenlet
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

_ENDLESS = 10**6


@dataclass
class _Microbatch:
    loss: Tensor | None
    syncs: bool


class _Window(list[Any]):
    """The microbatches of one step, whose number is not known until the case asks for the step."""

    def __init__(self, trainer: "PacedTrainer", first: _Microbatch | None) -> None:
        self._trainer, self._next, self._length = trainer, first, 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[_Microbatch | None]:
        while self._next is not None:
            self._length += 1
            self._trainer.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = self._next.syncs
            yield self._next
            self._next = self._trainer.pause()
        yield None


class PacedTrainer(Trainer):
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, **arguments: Any) -> None:
        settings = TrainingArguments(
            **arguments,
            max_steps=_ENDLESS,
            gradient_accumulation_steps=_ENDLESS,
            logging_strategy="no",
            save_strategy="no",
            logging_nan_inf_filter=False,
            ignore_data_skip=True,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            disable_tqdm=True,
            report_to=[],
        )
        super().__init__(model, settings, train_dataset=_Nothing())
        self.optimizer = optimizer
        self._loop: Any = None
        self._norm: Tensor | None = None

    def start(self, resume_from: Path | None = None) -> None:
        self.stop()
        self._loop = greenlet(self.train)
        self._loop.switch(resume_from and str(resume_from))

    def stop(self) -> None:
        if self._loop:
            self._loop.throw()

    def pause(self) -> Any:
        return self._loop.parent.switch()

    def accumulate(self, loss: Tensor, syncs: bool) -> None:
        if self._loop.dead:  # An exception has ended it, and a user would call `train()` again.
            self.start()
        self._loop.switch(_Microbatch(loss, syncs))

    def update(self, batches: Sequence[Mapping[str, Tensor]] | None = None) -> Tensor | None:
        """End the step; with `batches`, after the `Trainer` has run and weighted those itself."""
        self._loop.switch(batches)
        norm, self._norm = self._norm, None
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm  # type: ignore[union-attr]

    def evaluate_by(self, forward: Callable[[nn.Module], Any]) -> Any:
        self._evaluation = [forward]
        self.evaluate([{"input": 0}] * self.args.world_size)  # type: ignore[arg-type]
        return self._evaluation.pop()

    def save_into(self, folder: Path) -> None:
        self.args.output_dir = str(folder)
        self._save_checkpoint(cast(nn.Module, self.model), None)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """The `Trainer`'s constant schedule would undo a case's own change of the learning rate."""
        schedule: Any = torch.optim.lr_scheduler.ConstantLR(cast(Any, self.optimizer), 1.0, 0)
        self.lr_scheduler = schedule
        return self.lr_scheduler

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        order = self.pause()
        self.loss_is_scaled_for_ga = None if isinstance(order, Sequence) else True
        if not isinstance(order, Sequence):
            return _Window(self, order), None
        self.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = False
        return super().get_batch_samples(iter(order), len(order), device)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if inputs is None:
            return self._tr_loss.new_zeros(())
        if not isinstance(inputs, _Microbatch):
            return super().training_step(model, inputs, num_items_in_batch)
        self._loss, inputs.loss, was_training = inputs.loss, None, model.training
        try:
            return super().training_step(model, {"input": 0}).float()
        finally:
            self._loss = None
            model.train(was_training)

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return self._loss if "labels" not in inputs else super().compute_loss(model, inputs, *args, **kwargs)

    def prediction_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._evaluation = [self._evaluation.pop()(model)]
        return None, None, None

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        self._norm = super()._clip_grad_norm(model)
        return self._norm


class _Nothing(torch.utils.data.IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(())
