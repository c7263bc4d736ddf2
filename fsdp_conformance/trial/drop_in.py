"""Drives an implementation through one of PyTorch's two APIs, as PyTorch's manual says to.

A case passes one of these as `through=`. The implementation's own adapter then only names the modules of
its API: clipping, loss scaling and checkpoints are PyTorch's, as in a program written for PyTorch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from torch import nn

from fsdp_conformance.adapters.bundled.fsdp1 import FlatFSDP1Adapter, FSDP1Adapter
from fsdp_conformance.adapters.bundled.fsdp2 import TorchFSDP2Adapter
from fsdp_conformance.adapters.interface import Adapter, Sharded
from fsdp_conformance.adapters.plan import OptimizerFactory, Plan
from fsdp_conformance.oracle.policies import Precision
from fsdp_conformance.spec.features import Feature


@dataclass(frozen=True)
class DropIn:
    #: More keywords for every unit. They replace those that follow from the setup.
    keywords: Mapping[str, Any] = field(default_factory=dict)
    #: Applied to the sharded model.
    configure: Callable[[Any], object] = lambda model: None

    feature: ClassVar[Feature]

    def adapter(self, own: Adapter) -> Adapter:
        driver = self._driver(own)
        driver.api_modules, driver.dtypes = own.api_modules, own.dtypes
        driver.features = driver.features & own.features
        driver.preload()
        return driver

    def _driver(self, own: Adapter) -> Adapter:
        raise NotImplementedError


@dataclass(frozen=True)
class FullyShard(DropIn):
    """For `through=`: shards with FSDP2's API. `keywords` go to every call of `fully_shard`."""

    #: The names of units that go to `fully_shard` together, as a list.
    lists: Sequence[Sequence[str]] = ()
    #: More fields for every unit's `MixedPrecisionPolicy`.
    policy: Mapping[str, Any] = field(default_factory=dict)

    feature = Feature.FSDP2_API

    def _driver(self, own: Adapter) -> Adapter:
        return _FullyShardDriver(self)


@dataclass(frozen=True)
class Wrapper(DropIn):
    """For `through=`: shards with FSDP1's API. `keywords` go to every `FullyShardedDataParallel`."""

    feature = Feature.FSDP1_API

    def _driver(self, own: Adapter) -> Adapter:
        return _WrapperDriver(
            self, self.keywords.get("use_orig_params", getattr(own, "use_orig_params", True))
        )


class _FullyShardDriver(TorchFSDP2Adapter):
    def __init__(self, use: FullyShard) -> None:
        self._use = use

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        self._lists = [[model.get_submodule(name) for name in names] for names in self._use.lists]
        self._due = set(plan.units)
        sharded = super().shard(model, plan, make_optimizer)
        del self._lists, self._due
        self._use.configure(model)
        return sharded

    def _shard_unit(self, unit: nn.Module, options: dict[str, Any]) -> None:
        self._due.discard(unit)
        members = next((members for members in self._lists if unit in members), None)
        if self._use.policy:
            options = options | {"mp_policy": replace(options["mp_policy"], **self._use.policy)}
        if members is None or self._due.isdisjoint(members):
            self.api.fully_shard(members or unit, **options | dict(self._use.keywords))


class _WrapperDriver(FSDP1Adapter):
    def __init__(self, use: Wrapper, use_orig_params: bool) -> None:
        self._use, self.use_orig_params = use, use_orig_params
        self.features = (FSDP1Adapter if use_orig_params else FlatFSDP1Adapter).features

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        sharded = super().shard(model, plan, make_optimizer)
        self._use.configure(sharded.module)
        return sharded

    def _options(self, plan: Plan, precision: Precision) -> dict[str, Any]:
        return super()._options(plan, precision) | dict(self._use.keywords)
