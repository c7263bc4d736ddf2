"""Runs every probe on the ranks of one device."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fsdp_conformance.authoring.bases import FSDPTest
from fsdp_conformance.authoring.description import describe
from fsdp_conformance.probes.order import LINKS, Link, between_streams
from fsdp_conformance.probes.values import VALUES
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.report.render.terminal import explain
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.timing import may_overtake

_MARKER = "probe: "
_SLOWNESS = 5


class Probes(FSDPTest):
    def test_all(self) -> None:
        for name, link in LINKS.items():
            self._note(f"two streams, and between them {name}", partial(self._order, link))
        for name, probe in VALUES.items():
            self._note(name, partial(probe, self.context))

    def _order(self, link: Link) -> str:
        overtakes = may_overtake(self.context, partial(between_streams, link, self.device))
        return "unordered" if overtakes else "ordered"

    def _note(self, name: str, probe: Callable[[], object]) -> None:
        try:
            seen = str(probe())
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            seen = "raises"
        print(_MARKER + json.dumps([name, seen]))


def survey(runner: Runner, world_size: int) -> dict[str, str]:
    """What the first rank saw, by probe."""
    result = runner.run(replace(describe(Probes, "test_all"), world_size=world_size, slowness=_SLOWNESS))
    if result.verdict is not Verdict.PASS:
        raise SetupError(f"The probes did not finish on {runner.machine.device}.\n{explain(result, {})}")
    lines = next(report.output for report in result.ranks if report.rank == 0).splitlines()
    return dict(json.loads(line.removeprefix(_MARKER)) for line in lines if line.startswith(_MARKER))
