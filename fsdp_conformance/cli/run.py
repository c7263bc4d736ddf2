"""`fsdp-conformance run`: pytest, pointed at the installed suites, on one machine or under `torchrun`."""

import os
import re
from collections.abc import Sequence
from contextlib import closing, suppress

from fsdp_conformance.plugin.earlier_report import EarlierReport
from fsdp_conformance.ranks.node import LocalNode
from fsdp_conformance.spec.errors import SetupError

#: torchrun sets them all. Some of them alone are left over from something else.
_TORCHRUN_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "LOCAL_RANK",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
)
_TORCHRUN = re.compile(r"(.*/)?torchrun|torch\.distributed\.(run|launch)")


def run_suites(arguments: Sequence[str], *plugins: object) -> int:
    is_launched = all(os.getenv(name) for name in _TORCHRUN_VARIABLES)
    is_spare = is_launched and os.environ["LOCAL_RANK"] != "0"
    if is_spare and _has_torchrun_above():
        return 0  # one process serves all of a node's devices
    earlier = EarlierReport()
    if is_spare or not is_launched or os.environ["GROUP_RANK"] == "0":
        earlier.claim(arguments)
    if is_spare:
        raise SetupError(
            f"LOCAL_RANK is {os.environ['LOCAL_RANK']}, among torchrun's other variables, but torchrun did "
            "not start this process. Unset TORCHELASTIC_RUN_ID, or start one process on each node."
        )
    if not is_launched or os.environ["GROUP_WORLD_SIZE"] == "1":
        with closing(LocalNode()) as node:
            from fsdp_conformance.plugin.nodes import HeadStart

            return _run_pytest(arguments, earlier, HeadStart(node), *plugins)
    from fsdp_conformance.plugin.nodes import Cluster
    from fsdp_conformance.ranks.cluster.launch import take_part

    return take_part(lambda nodes: _run_pytest(arguments, earlier, Cluster(nodes), *plugins))


def _has_torchrun_above() -> bool:
    import psutil

    for parent in psutil.Process().parents():
        with suppress(psutil.Error):
            if any(map(_TORCHRUN.fullmatch, parent.cmdline())):
                return True
    return False


def _run_pytest(arguments: Sequence[str], *plugins: object) -> int:
    import pytest

    from fsdp_conformance.plugin.options import with_values_attached

    words = ["-p", "fsdp_conformance.plugin", "--fsdp-installed", *with_values_attached(arguments)]
    return int(pytest.main(words, list(plugins)))
