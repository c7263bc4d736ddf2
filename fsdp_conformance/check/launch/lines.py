"""The two forms of a launch line."""

from dataclasses import dataclass, field

#: Stands for each rank's local rank in a script's arguments, as it does for torchrun.
LOCAL_RANK = "${local_rank}"


@dataclass(frozen=True)
class Launch:
    """A request to run one Python program on many ranks."""

    #: What follows `python`: a script, or "-m" and a module, and then its arguments.
    words: tuple[str, ...]
    nodes: int = 1
    #: 0 for as many as there are devices.
    per_node: int = 0
    #: What the launcher adds to the environment of `check`, or removes from it.
    variables: dict[str, str | None] = field(default_factory=dict)
    folder: str = "."
    #: Each rank sees one device, and is told that its local rank is 0.
    has_virtual_local_rank: bool = False


@dataclass(frozen=True)
class Command:
    """A program that sooner or later makes a `Launch`."""

    words: tuple[str, ...]
    #: The script or module that was seen to start its own ranks, and how many nodes and ranks on each.
    own_launcher: tuple[str, int, int] | None = None
