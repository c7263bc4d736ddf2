"""Says what a difference between the two runs means: who is to blame, what happened, and the remedy.

A plain string instead says why the difference proves nothing.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from fsdp_conformance.check.invariants import LOCAL_NORM, LOCAL_NORM_REMEDY, differ, name_some
from fsdp_conformance.check.records import Blame
from fsdp_conformance.check.shadow.reference import Key, Reference
from fsdp_conformance.oracle.tolerance import Deviation

Account = tuple[Blame, str, str] | str
OTHER_STEPS = "with unsharded parameters the script does not step when it did before"
OTHER_BATCHES = "the script does not feed the same batches when it is run again"


def _extent(apart: list[Deviation]) -> str:
    worst = apart[0]
    share = f"by {100 * worst.error / worst.size:.3g}%" if worst.size and worst.error == worst.error else ""
    return f"{name_some([each.name for each in apart])} {share}".strip()


def wrong_gradients(
    apart: list[Deviation], theirs: Mapping[str, Tensor], ours: Mapping[str, Tensor]
) -> Account:
    name = apart[0].name
    what = f"Backward's gradients differ from the unsharded ones for {_extent(apart)}."
    if name not in theirs:
        what += f" {name} has none at all."
    elif name in ours and apart[0].size:
        sharded, whole = theirs[name].double(), ours[name].double()
        factor = float(sharded.dot(whole) / whole.dot(whole))
        if float((sharded - factor * whole).norm()) < 0.1 * float((sharded - whole).norm()):
            what += f" That of {name} is {factor:.4g} times what it should be."
    remedy = (
        "The script repeats itself, and both runs had equal weights and inputs. Try another version of the "
        "engine or other options, and report it to its authors. A forward that reads shards or "
        "shapes of parameters outside their unit can also cause this."
    )
    return Blame.ENGINE, what, remedy


def factors_by_rank(reference: Reference, key: Key) -> dict[int, float]:
    """By how much each rank scaled its gradients between backward and the step."""
    squares: dict[tuple[int, str], float] = defaultdict(float)
    for name in reference.names(key):
        for kind in ("raw", "used"):
            for rank, values in reference.pieces(key, kind, name).items():
                squares[rank, kind] += float(values.double().square().sum())
    ranks = sorted(rank for (rank, kind), total in squares.items() if kind == "raw" and total)
    return {rank: math.sqrt(squares[rank, "used"] / squares[rank, "raw"]) for rank in ranks}


def handled_differently(apart: list[Deviation], factors: dict[int, float], communicated: bool) -> Account:
    what = f"Between backward and the step, the gradients of {_extent(apart)} differ from unsharded ones."
    if factors and differ(list(factors.values())):
        listed = ", ".join(f"rank {rank} by {factor:.4g}" for rank, factor in list(factors.items())[:4])
        what = f"{LOCAL_NORM} The ranks scaled theirs by different factors: {listed}."
        return Blame.SCRIPT, what, LOCAL_NORM_REMEDY
    if communicated:
        return "the script combines values of its shards by a collective, which counts unsharded ones twice"
    return (
        Blame.ENGINE,
        what,
        "All ranks scaled alike, but by a wrong norm. Report it to the engine's authors.",
    )


def other_update(apart: list[Deviation], communicated: bool) -> Account:
    if communicated:
        return "the optimizer communicates, and so computes differently with unsharded parameters"
    return (
        Blame.SCRIPT,
        f"From equal weights and gradients, the optimizer moves {_extent(apart)} differently from "
        "unsharded parameters.",
        "Under FSDP1 parameters are flat, so choose weight decay and parameter groups by name before "
        "wrapping, with `use_orig_params=True`. An optimizer that uses norms or matrices must gather them.",
    )


def edited_between_steps(apart: list[Deviation]) -> Account:
    return (
        Blame.SCRIPT,
        f"Outside the optimizer, the script changes {_extent(apart)} differently from unsharded parameters.",
        "Change weights while they are sharded and through their DTensors, or inside `summon_full_params`. "
        "What is written to a gathered copy is lost.",
    )


def unreduced(names: list[str]) -> tuple[Blame, str, str]:
    return (
        Blame.SCRIPT,
        f"The optimizer steps while the gradients of {name_some(names)} still wait for their reduction.",
        "Run the last backward before each step outside `no_sync()`, or after "
        "`set_requires_gradient_sync(True)`.",
    )
