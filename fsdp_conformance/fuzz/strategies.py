"""Draws programs that use only what the adapter claims. Hypothesis shrinks towards each first choice."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from fsdp_conformance.fuzz.program import Action, Program
from fsdp_conformance.spec.features import Feature

_CHECKPOINTS = {
    "FULL": (Feature.LOAD_STATE,),
    "LOCAL": (Feature.LOCAL_STATE,),
    "FULL_WITH_OPTIMIZER": (Feature.LOAD_STATE, Feature.OPTIMIZER_STATE),
    "SHARDED": (Feature.SHARDED_CHECKPOINT,),
}
_BETWEEN_STEPS = ("freeze", "unfreeze", "save", "load")


class _Menu:
    def __init__(self, draw: st.DrawFn, features: Collection[str]) -> None:
        self.draw, self.features = draw, features

    def has(self, *features: Feature) -> bool:
        return all(feature.value in self.features for feature in features)

    def maybe(self, default: Any, *options: tuple[Any, ...]) -> Any:
        """`default` half of the time, else the value of an option (value, features it needs...)."""
        offered = [value for value, *needs in options if self.has(*needs)]
        return self.draw(st.sampled_from([default] * len(offered) + offered)) if offered else default


@st.composite
def programs(draw: st.DrawFn, features: Collection[str], world_sizes: list[int], on_device: bool) -> Program:
    menu = _Menu(draw, features)
    world_size = draw(st.sampled_from(world_sizes))
    hidden = tuple(draw(st.lists(st.integers(1, 13), min_size=1, max_size=4)))
    parts = [f"parts.{index}" for index in range(len(hidden))]
    candidates = [*parts, *(f"{part}.inner" for part in parts), "stem", "head"]
    weights = ["stem.weight", *(f"{part}.mix.weight" for part in parts), "head.weight"]
    program = Program(
        world_size=world_size,
        width=draw(st.integers(2, 9)),
        hidden=hidden,
        units=tuple(name for name in candidates if draw(st.booleans())),
        actions=tuple(draw(st.lists(_actions(features, len(hidden)), max_size=8))),
        extra=menu.maybe("", ("buffers",), ("scalar",)),
        tie=menu.maybe(
            None, *(((a, b), Feature.TIED) for i, a in enumerate(weights) for b in weights[i + 1 :])
        ),
        recompute=menu.maybe("", ("plain", Feature.RECOMPUTE), ("reentrant", Feature.RECOMPUTE)),
        frozen=menu.maybe((), *(((name,), Feature.FROZEN) for name in candidates[:-1])),
        **_settings(menu, world_size, on_device),
    )
    return _made_valid(program)


def _settings(menu: _Menu, world_size: int, on_device: bool) -> dict[str, Any]:
    mixed = Feature.MIXED_PRECISION
    replicas = [count for count in range(1, world_size + 1) if world_size % count == 0]
    clips = [(order, limit) for order in (2.0, 1.0, math.inf) for limit in (0.1, 100.0)]
    formats = [name for name, needs in _CHECKPOINTS.items() if menu.has(*needs)]
    return {
        "replicas": menu.maybe(None, *((count, Feature.HYBRID) for count in replicas)),
        "no_reshard": menu.maybe(False, (True, Feature.NO_RESHARD)),
        "precision": menu.maybe(
            (),
            (("bfloat16",), mixed),
            (("float16",), mixed),
            (("bfloat16", "float32"), mixed, Feature.REDUCE_DTYPE),
        ),
        "offload": on_device and menu.maybe(False, (True, Feature.CPU_OFFLOAD)),
        "placement": menu.maybe("", ("HOST", Feature.HOST_INIT), ("META", Feature.META_INIT)),
        "clip": menu.maybe(None, *((clip, Feature.CLIPPING) for clip in clips)),
        "adamw": menu.maybe(False, (True,)),
        "checkpoint": menu.draw(st.sampled_from(formats)) if formats else "",
    }


@st.composite
def _actions(draw: st.DrawFn, features: Collection[str], parts: int) -> Action:
    menu = _Menu(draw, features)
    kinds: list[Any] = ["train", "train", "accumulate", "read", "zero", "save", "load"]
    kinds += ["evaluate"] * menu.has(Feature.CONTROL_FLOW) + ["freeze", "unfreeze"] * menu.has(
        Feature.REFREEZE
    )
    kind = draw(st.sampled_from(kinds))
    if kind in ("freeze", "unfreeze"):
        return Action(kind, part=draw(st.integers(0, parts - 1)))
    flag = kind in ("evaluate", "zero") or (kind == "accumulate" and menu.has(Feature.NO_SYNC))
    route = None
    if kind in ("train", "accumulate", "evaluate") and menu.has(Feature.CONTROL_FLOW, Feature.TIED):
        route = draw(st.none() | st.lists(st.integers(0, parts - 1), max_size=4).map(tuple))
    return Action(kind, route, flag and draw(st.booleans()))


def _made_valid(program: Program) -> Program:
    """Takes out what has no one right answer, even in plain PyTorch."""
    actions: list[Action] = []
    pending = saved = False
    for action in program.actions:
        between_steps = action.kind in _BETWEEN_STEPS or action.kind == "zero"
        if (pending and between_steps) or (action.kind == "load" and not saved):
            continue
        if action.kind == "save" and not program.checkpoint:
            continue
        pending = action.kind == "accumulate" or (pending and action.kind != "train")
        saved |= action.kind == "save"
        actions.append(action)
    program = replace(program, actions=tuple(actions))
    kinds = {action.kind for action in actions}
    if program.recompute:
        # A counter would count the recomputation, and a reentrant checkpoint needs an input with a gradient.
        extra = "" if program.extra == "buffers" else program.extra
        program = replace(program, extra=extra, frozen=() if program.frozen == ("stem",) else program.frozen)
    if program.tie and (program.frozen or kinds & {"freeze", "unfreeze"}):
        program = replace(program, tie=None)  # which name's setting would count?
    lazy_state = program.skips_parts or kinds & {"freeze", "unfreeze"}
    if lazy_state and program.checkpoint not in ("", "LOCAL"):
        program = replace(
            program, checkpoint="FULL"
        )  # optimizers make state only for what has had a gradient
    return replace(program, adamw=program.adamw and not program.skips_parts)
