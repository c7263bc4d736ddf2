"""The few cases that catch most faults, for every commit. `benchmarks/smoke.py` chooses them."""

from functools import cache
from pathlib import Path

from fsdp_conformance.authoring.description import Case


@cache
def smoke_ids() -> frozenset[str]:
    return frozenset(Path(__file__).with_name("smoke.txt").read_text(encoding="utf-8").splitlines())


def is_smoke(case: Case) -> bool:
    return case.id in smoke_ids()
