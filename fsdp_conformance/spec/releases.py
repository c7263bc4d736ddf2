"""What PyTorch changed on purpose, and in which release. Names that it added are found by introspection."""

from enum import Enum

from packaging.version import InvalidVersion, Version

#: The newest release of torch that the cases and the bundled expectations describe.
NEWEST_TORCH = "2.16"


class Change(Enum):
    """A behaviour that torch has had since a release. `torch_has(change)` asks about the installed one."""

    FLAT_SHARD_DIMENSIONS = "2.13", "a `dp_mesh_dims` that makes one dimension of several sharded ones"
    SPLIT_GROUP_KEEPS_ORDER = "2.14", "a `split_group` that keeps the order of ranks, and never returns None"
    BFLOAT16_PREMUL_SUM = "2.14", "a PREMUL_SUM that gives NCCL its factor in bfloat16"
    SPMD_TYPES = "2.14", "a `fully_shard` for plain parameters that `spmd_types` annotates"
    OWN_REDUCE_DTYPE = "2.15", "reductions in the parameter's own dtype by default"
    GRAD_DTYPE = "2.15", "shards that keep a parameter's `grad_dtype`"
    RESET_DROPS_GRADIENTS = "2.15", "a `reset_iter_state` that drops the sharded gradients"
    EARLY_RELEASE = "2.15", "all-gather extensions that can have their gathered inputs freed early"
    ASSIGNMENT_DOES_NOT_WAIT = "2.15", "assignments of a number for which the host does not wait"
    HELPERS_KEEP_GRAD_DTYPE = "2.16", "state-dict helpers that take parameters with a `grad_dtype`"
    UNEVEN_ANY_DIMENSION = "2.16", "uneven shards on any dimension"
    UNPADDED_IS_VALUE_ERROR = "2.16", "ValueError for an all-gather extension that does not pad"

    def __init__(self, release: str, description: str) -> None:
        self.release, self.description = release, description

    def __str__(self) -> str:
        return self.description

    def is_in(self, torch_version: str) -> bool:
        return _release(torch_version) >= _release(self.release)


def is_newer_than_described(torch_version: str) -> bool:
    return _release(torch_version) > _release(NEWEST_TORCH)


def _release(version: str) -> tuple[int, ...]:
    """A nightly build counts as the release that it leads to."""
    try:
        return Version(version).release[:2]
    except InvalidVersion:
        return ()
