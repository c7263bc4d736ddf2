"""The tuning methods of the top-level `fully_shard`, which has one way of doing each thing.

They are accepted and have no effect. In `reference_impl.fsdp` each has its real one.
"""

from torch import nn


class TuningHints:
    def set_modules_to_forward_prefetch(self, modules: list[nn.Module]) -> None:
        """The engine prefetches one unit, by the order of the last pass."""

    def set_modules_to_backward_prefetch(self, modules: list[nn.Module]) -> None:
        """The engine prefetches one unit, by the order of this pass."""

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        """The engine gathers afresh in every forward, as the shards may have changed."""

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """The engine finishes its reductions in every backward."""

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """The engine sums over replicas whenever it sums over shards."""

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """The engine's collectives always sum."""
