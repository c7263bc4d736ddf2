"""A drawn model and training loop, as plain data. Every default is the simplest choice."""

from dataclasses import dataclass, fields
from typing import Literal


@dataclass(frozen=True)
class Action:
    kind: Literal["train", "accumulate", "evaluate", "read", "zero", "freeze", "unfreeze", "save", "load"]
    #: Which parts run, in which order; `None` for all.
    route: tuple[int, ...] | None = None
    #: For "accumulate": no sync. For "evaluate": gradients enabled. For "zero": zeros rather than `None`.
    flag: bool = False
    part: int = 0


@dataclass(frozen=True)
class Program:
    world_size: int
    width: int
    hidden: tuple[int, ...]
    units: tuple[str, ...]
    actions: tuple[Action, ...]
    extra: str = ""
    tie: tuple[str, str] | None = None
    recompute: str = ""
    frozen: tuple[str, ...] = ()
    replicas: int | None = None
    no_reshard: bool = False
    #: The names of the parameter and reduce dtypes.
    precision: tuple[str, ...] = ()
    offload: bool = False
    placement: str = ""
    #: The norm's order, and the limit.
    clip: tuple[float, float] | None = None
    adamw: bool = False
    checkpoint: str = ""

    @property
    def skips_parts(self) -> bool:
        return any(a.route is not None and len(set(a.route)) < len(self.hidden) for a in self.actions)

    def unit_of(self, name: str) -> str:
        enclosing = [unit for unit in self.units if name == unit or name.startswith(f"{unit}.")]
        return max(enclosing, key=len, default="")

    def traits(self) -> frozenset[str]:
        """What is special about it. A program with all the traits of a finding would only find that again."""
        found = {field.name for field in fields(self)[5:] if getattr(self, field.name)} - {"checkpoint"}
        found |= {action.kind for action in self.actions} - {"train"}
        found |= {"route" for action in self.actions if action.route is not None}
        found |= {f"{action.kind} flag" for action in self.actions if action.flag}
        return frozenset(found)
