"""Writes a program as a test file. The fuzzer runs that very text, so a finding needs no translation."""

import math
import re

from fsdp_conformance.fuzz.program import Action, Program

CLASS_NAME, METHOD_NAME = "TestFinding", "test_finding"
_PUBLIC_NAMES = (
    "ADAMW",
    "PLAIN_SGD",
    "Checkpoint",
    "Clip",
    "Format",
    "FSDPTest",
    "Placement",
    "Precision",
    "conforms",
)


def write_source(program: Program, header: str = "") -> str:
    lines = [f"trial = self.start({', '.join(_setup(program))})", *_steps(program), "trial.train(1)"]
    refusable = any("trigger" in line for line in lines)
    clause = "CORRECT_OR_REFUSED" if refusable else "CORRECT"
    body = (
        f"class {CLASS_NAME}(FSDPTest):\n"
        f"    world_size = {program.world_size}\n\n"
        f"    @conforms({clause})\n"
        f"    def {METHOD_NAME}(self{', trigger' if refusable else ''}):\n"
    ) + "".join(f"        {line}\n" for line in lines)
    used = [name for name in _PUBLIC_NAMES if re.search(rf"\b{name}\b", body)]
    comments = "".join(f"# {line}".rstrip() + "\n" for line in header.splitlines())
    return (
        (f"{comments}\n" if comments else "")
        + ("import torch\n\n" if "torch." in body else "")
        + f"from fsdp_conformance import {', '.join(used)}\n"
        + f"from fsdp_conformance.fuzz.clauses import {clause}\n"
        + f"from fsdp_conformance.models import Assembled\n\n\n{body}"
    )


def _refusable(value: str, control: str, when: object = True) -> str:
    return f"{value} if trigger else {control}" if when else value


def _model(program: Program) -> str:
    arguments = [str(program.width), str(program.hidden)]
    if program.extra:
        arguments.append(f"extra={_refusable(repr(program.extra), repr(''), program.extra == 'scalar')}")
    if program.tie:
        apart = program.unit_of(program.tie[0]) != program.unit_of(program.tie[1])
        arguments.append(f"ties={_refusable(f'[{program.tie}]', '[]', apart or program.placement == 'META')}")
    if program.recompute:
        arguments.append(f"recompute={program.recompute!r}")
    return f"lambda: Assembled({', '.join(arguments)})"


def _setup(program: Program) -> list[str]:
    setup = [_model(program), f"units={list(program.units)}"]
    if program.frozen:
        setup.append(
            f"frozen={_refusable(str(program.frozen), '()', program.frozen[0] not in program.units)}"
        )
    if program.clip:
        order, limit = program.clip
        setup.append(f"clip=Clip({limit}, {_refusable('torch.inf', '2') if order == math.inf else order})")
    choices = {
        f"replicas={program.replicas}": program.replicas,
        "reshard_after_forward=False": program.no_reshard,
        f"precision=Precision({', '.join(f'torch.{name}' for name in program.precision)})": program.precision,
        "offload=True": program.offload,
        f"placement=Placement.{program.placement}": program.placement,
        "optimizer=ADAMW": program.adamw,
        "optimizer=PLAIN_SGD": program.skips_parts,
    }
    return setup + [text for text, chosen in choices.items() if chosen]


def _steps(program: Program) -> list[str]:
    lines: list[str] = []
    after_forward = False
    for action in program.actions:
        line = _call(action, program)
        partial = action.kind in ("freeze", "unfreeze") and f"parts.{action.part}" not in program.units
        lines += (
            ["if trigger:", f"    {line}"] if partial or (action.kind == "load" and after_forward) else [line]
        )
        lines += ["trial.step()"] if action.kind == "train" else []
        after_forward = action.kind == "evaluate" or (after_forward and action.kind != "train")
    return lines


def _call(action: Action, program: Program) -> str:
    route = [] if action.route is None else [f"route={action.route}"]
    if action.kind == "train":
        return f"trial.accumulate({', '.join(route)})"
    if action.kind == "accumulate":
        return f"trial.accumulate({', '.join(['last=False', *['sync=False'] * action.flag, *route])})"
    if action.kind == "evaluate":
        return f"trial.evaluate({', '.join([*['grad=True'] * action.flag, *route])})"
    return {
        "read": "trial.check_weights()",
        "zero": f"trial.zero_grad({'set_to_none=False' if action.flag else ''})",
        "freeze": f"trial.set_requires_grad('parts.{action.part}', False)",
        "unfreeze": f"trial.set_requires_grad('parts.{action.part}', True)",
        "save": f"saved = Checkpoint.of(trial, Format.{program.checkpoint})",
        "load": "saved.restore(trial)",
    }[action.kind]
