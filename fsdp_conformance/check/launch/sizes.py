"""Scales a launch down to what this machine can run, and says how."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from fsdp_conformance.check.launch.lines import Launch
from fsdp_conformance.report.text import count
from fsdp_conformance.spec.errors import SetupError

#: The fewest that shard, or that make a dimension of a mesh.
FEWEST_RANKS = 2
_MOST_FOR_A_CLUSTER = 8
_PARALLELISM, _SHARD = "PARALLELISM_CONFIG_{}_SIZE", "DP_SHARD"
_DIMENSIONS = ("DP_REPLICATE", _SHARD, "TP", "CP", "SP")


@dataclass(frozen=True)
class Room:
    """How many ranks a run may have."""

    most: int
    #: What the user has given `check` beside a command. These replace the command's own numbers.
    nodes: int = 0
    per_node: int = 0
    #: The command's numbers are set aside even where they would fit.
    is_frugal: bool = False


@dataclass(frozen=True)
class Sizes:
    nodes: int
    per_node: int
    #: Accelerate's sizes of its mesh, as far as they had to change.
    variables: dict[str, str] = field(default_factory=dict)
    #: Empty if the launch runs as it was asked for.
    account: str = ""

    @property
    def ranks(self) -> int:
        return self.nodes * self.per_node


def fit(launch: Launch, variables: Mapping[str, str], room: Room) -> Sizes:
    asked = Sizes(launch.nodes, launch.per_node or FEWEST_RANKS)
    mesh = {name: int(variables.get(_PARALLELISM.format(name), 1)) for name in _DIMENSIONS}
    mesh = {name: size for name, size in mesh.items() if size > 1}
    least = FEWEST_RANKS ** max(1, len(mesh))
    if room.nodes or room.per_node:
        sizes = Sizes(room.nodes or 1, room.per_node or FEWEST_RANKS)
    else:
        sizes = Sizes(1, least) if room.is_frugal else asked
    if sizes.ranks < FEWEST_RANKS:
        raise SetupError(
            "The launch has one rank, and one rank shards nothing. Give `check --nproc-per-node 2`."
        )
    if sizes.ranks > (room.most if sizes.nodes == 1 else min(room.most, _MOST_FOR_A_CLUSTER)):
        sizes = _scaled_down(sizes, least, room.most)
    if (sizes.nodes, sizes.per_node) == (asked.nodes, asked.per_node) and math.prod(
        mesh.values()
    ) <= sizes.ranks:
        return sizes
    smaller = _smaller_mesh(mesh, sizes.ranks) if mesh else {}
    changes = [
        f"{name.lower()}_size {mesh.get(name, 1)} became {size}"
        for name, size in smaller.items()
        if mesh.get(name) != size
    ]
    account = "; ".join([f"{_describe(asked)} became {_describe(sizes)}", *changes])
    changed = {_PARALLELISM.format(name): str(size) for name, size in smaller.items()}
    return Sizes(sizes.nodes, sizes.per_node, changed, account)


def _scaled_down(sizes: Sizes, least: int, most: int) -> Sizes:
    """Two nodes of two ranks still show what goes by the node, such as an HSDP mesh or `LOCAL_RANK`."""
    if sizes.nodes == 1 or most < 2 * min(sizes.per_node, FEWEST_RANKS):
        return Sizes(1, min(most, _MOST_FOR_A_CLUSTER))
    return Sizes(2, min(sizes.per_node, max(FEWEST_RANKS, least // 2), most // 2))


def _smaller_mesh(mesh: dict[str, int], ranks: int) -> dict[str, int]:
    """Every dimension stays, and the sharded one takes the ranks that are left."""
    rest = _SHARD if _SHARD in mesh else next(iter(mesh))
    others = FEWEST_RANKS ** (len(mesh) - 1)
    if ranks % others or ranks == others:
        names = " and ".join(f"{name.lower()}_size" for name in mesh)
        raise SetupError(
            f"The mesh of {names} does not fit {ranks} ranks. Give --nproc-per-node {2 * others}."
        )
    return dict.fromkeys(mesh, FEWEST_RANKS) | {rest: ranks // others}


def _describe(sizes: Sizes) -> str:
    return (f"{sizes.nodes} nodes of " if sizes.nodes > 1 else "") + count(sizes.per_node, "rank")
