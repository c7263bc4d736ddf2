"""A trial in which Lightning's `Trainer` runs the loop, under the strategy that the adapter supplies."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.adapters.interface import Adapter, Sharded
from fsdp_conformance.adapters.plan import OptimizerFactory, Plan
from fsdp_conformance.oracle.batch import map_tensors
from fsdp_conformance.oracle.policies import Precision
from fsdp_conformance.oracle.workload import ModelFactory
from fsdp_conformance.spec.errors import Mismatch
from fsdp_conformance.trial.rank import Rank
from fsdp_conformance.trial.setup import Setup
from fsdp_conformance.trial.trial import Trial

_STEPS_PER_EPOCH = 2
_FILE_NAME = "model.ckpt"
_QUIET: dict[str, Any] = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


class LightningTrial(Trial):
    """Use `fit` and `run` in place of `train` and `evaluate`. The keywords are the fields of `Setup`.

    `trainer` holds keywords for `Trainer`, and `strategy` for `FSDPStrategy`. With `strategy`, even an empty
    one, those alone set the precision, and `precision` tells the oracle what they should come to.
    """

    sharded: "_UnderTrainer"

    def __init__(
        self,
        rank: Rank,
        factory: ModelFactory,
        *,
        trainer: Mapping[str, Any] | None = None,
        strategy: Mapping[str, Any] | None = None,
        **setup: Any,
    ) -> None:
        super().__init__(rank, factory, Setup(**setup), _TrainerAdapter(rank, trainer or {}, strategy))
        self.sharded.host.trial = self

    @property
    def trainer(self) -> Any:
        return self.sharded.trainer

    def fit(self, epochs: int = 1, **forward: Any) -> None:
        """Train, and validate after each epoch, until the job has done `epochs`. Then compare weights."""
        self.trainer.fit_loop.max_epochs = epochs
        self.sharded.run("fit", forward, range(_STEPS_PER_EPOCH), range(1))
        if (steps := self.trainer.global_step) != epochs * _STEPS_PER_EPOCH:
            raise Mismatch(f"the Trainer counts {steps} steps after {epochs} epoch(s) of {_STEPS_PER_EPOCH}")
        self.check_weights()

    def run(self, stage: str, **forward: Any) -> None:
        """One batch of "validate", "test" or "predict"."""
        clock = self.clock
        self.sharded.run(stage, forward, range(1))
        if self.clock == clock:
            raise Mismatch(f"Trainer.{stage} ran no batch")


class _TrainerAdapter(Adapter):
    features = frozenset()

    def __init__(self, rank: Rank, trainer: Mapping[str, Any], strategy: Mapping[str, Any] | None) -> None:
        self.rank, self.trainer_options, self.strategy_options = rank, trainer, strategy
        self.dtypes = rank.adapter.dtypes

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        from lightning.pytorch import Trainer

        from fsdp_conformance.adapters.bundled.lightning.cluster import hardware
        from fsdp_conformance.trial.lightning_module import Host

        adapter = self.rank.ready_adapter()
        if self.strategy_options is not None:
            plan = replace(plan, precision=Precision())
        strategy = adapter.lightning_strategy(plan, **self.strategy_options or {})
        options = hardware(plan.device, redirect_cuda=adapter.redirect_cuda) | dict(self.trainer_options)
        trainer = Trainer(strategy=strategy, num_sanity_val_steps=0, max_epochs=1, **_QUIET, **options)
        host = Host(model, lambda net: adapter.lightning_wrap(net, plan, strategy), make_optimizer)
        return _UnderTrainer(self.rank, trainer, host)


class _UnderTrainer(Sharded):
    """The `Trainer` does the backward, the step and the change of mode, so those do nothing here."""

    def __init__(self, rank: Rank, trainer: Any, host: Any) -> None:
        self.rank, self.trainer, self.host = rank, trainer, host
        self._checkpoint: Path | None = None

    def run(self, stage: str, keywords: dict[str, Any], *loaders: range) -> None:
        checkpoint, self._checkpoint, self.host.keywords = self._checkpoint, None, keywords
        getattr(self.trainer, stage)(self.host, *loaders, ckpt_path=checkpoint)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(lambda t: t.to(self.trainer.strategy.root_device), (args, kwargs))
        return self.host.net(*args, **kwargs)

    def backward(self, loss: Tensor, *, retain_graph: bool = False) -> None:
        pass

    def step(self) -> None:
        pass

    def zero_grad(self, *, set_to_none: bool = True) -> None:
        pass

    def train(self, mode: bool) -> None:
        pass

    def full_state(self) -> Mapping[str, Tensor]:
        folder = self.rank.shared_folder()
        self.save(folder)
        state = torch.load(folder / _FILE_NAME, map_location="cpu")["state_dict"]
        return {name.removeprefix("net."): tensor for name, tensor in state.items()}

    def save(self, folder: Path) -> None:
        self.trainer.save_checkpoint(folder / _FILE_NAME)

    def load(self, folder: Path) -> None:
        """Lightning loads a checkpoint as part of the next stage."""
        self._checkpoint = folder / _FILE_NAME
