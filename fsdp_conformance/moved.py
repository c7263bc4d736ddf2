"""Keeps the import paths of earlier releases working."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PREFIX = f"{__package__}."
#: A released module -> those that hold its names now.
_HOMES = {
    "adapters.cuda_only": ("adapters.bundled.cuda_only",),
    "adapters.deepspeed_sim": ("adapters.bundled.deepspeed_sim",),
    "adapters.deepspeed_zero3": ("adapters.bundled.deepspeed_zero3",),
    "adapters.fairscale_fsdp": ("adapters.bundled.fairscale_fsdp",),
    "adapters.fsdp1": ("adapters.bundled.fsdp1",),
    "adapters.fsdp2": ("adapters.bundled.fsdp2",),
    "adapters.lightning": ("adapters.bundled.lightning",),
    "adapters.lightning.cluster": ("adapters.bundled.lightning.cluster",),
    "adapters.lightning.fsdp": ("adapters.bundled.lightning.fsdp",),
    "adapters.lightning.model_parallel": ("adapters.bundled.lightning.model_parallel",),
    "adapters.lightning.options": ("adapters.bundled.lightning.options",),
    "adapters.lightning.reference_strategy": ("adapters.bundled.lightning.reference_strategy",),
    "adapters.megatron": ("adapters.bundled.megatron",),
    "adapters.reference": ("adapters.bundled.reference",),
    "adapters.simple_fsdp": ("adapters.bundled.simple_fsdp",),
    "case": ("authoring.bases",),
    "catalog": ("authoring.catalog",),
    "fuzz.command": ("commands.fuzz",),
    "fuzz.program": ("programs.program",),
    "fuzz.strategies": ("fuzz.search",),
    "mutants.command": ("commands.mutants",),
    "options": ("session.options",),
    "ranks.blame": ("judging.blame",),
    "ranks.case_import": ("ranks.worker.case_import",),
    "ranks.context": ("trial.rank",),
    "ranks.description": ("authoring.description",),
    "ranks.diagnosis": ("judging.diagnosis",),
    "ranks.execution": ("ranks.worker.execution",),
    "ranks.judgement": ("judging.verdict",),
    "ranks.marks": ("authoring.marks",),
    "ranks.preparation": ("ranks.worker.preparation",),
    "ranks.reporter": ("ranks.worker.reporter",),
    "ranks.simulated_groups": ("ranks.worker.simulated_groups",),
    "ranks.stacks": ("ranks.worker.stacks",),
    "ranks.surroundings": ("trial.global_state",),
    "ranks.testcase": ("authoring.testcase",),
    "session.cluster": ("session.nodes",),
    "report.commands": ("commands.report", "commands.compare", "commands.gate", "commands.expect"),
    "report.expectation_entry": ("report.expectations.entry",),
    "report.expectation_format": ("report.expectations.parsing",),
    "report.expectation_update": ("report.expectations.update",),
    "report.html": ("report.render.html",),
    "report.junit": ("report.render.junit",),
    "report.markdown": ("report.render.markdown",),
    "report.model": ("results",),
    "report.pictures": ("report.render.pictures",),
    "report.scoreboard": ("report.render.scoreboard",),
    "report.terminal": ("report.render.terminal",),
}


class _Importer:
    """A finder and loader. It derives from neither base, because importing those is slow."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_moved = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in _HOMES
        return ModuleSpec(name, self, is_package=True) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        homes: list[ModuleType] = [
            importlib.import_module(_PREFIX + name) for name in _HOMES[module.__name__.removeprefix(_PREFIX)]
        ]
        if len(homes) == 1 and not hasattr(homes[0], "__path__"):
            sys.modules[module.__name__] = homes[0]
        for home in homes:
            vars(module).update({name: value for name, value in vars(home).items() if name[0] != "_"})


def install() -> None:
    # First: a folder that a checkout has left behind would otherwise pass for a namespace package.
    sys.meta_path.insert(0, _Importer())
